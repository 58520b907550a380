"""Tiny random checkpoints, one for each way that weights are laid out. vLLM runs them all on a CPU.

They have no tokenizer: prompt them with token ids, or save one beside them.
"""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 512

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05}
_DECODER = _COMMON | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
# Every token visits every expert, so that rounding cannot route it differently in two implementations.
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 4}
# vLLM's CPU kernel for latent attention is compiled for these sizes only.
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}

ARCHITECTURES = {
    "dense": ("qwen3", _DECODER | {"head_dim": 32}),
    "tied": ("llama", _DECODER | {"tie_word_embeddings": True}),
    "biased": ("qwen2", _DECODER),
    "moe": ("qwen3_moe", _DECODER | _EXPERTS | {"head_dim": 32, "num_experts": 4}),
    "mla": (
        "deepseek_v2",
        _DECODER
        | _EXPERTS
        | _LATENT
        | {"num_key_value_heads": 4, "q_lora_rank": None, "n_routed_experts": 4, "first_k_dense_replace": 2},
    ),
    "transposing": ("gpt2", _COMMON | {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 2048}),
}


def build_model(architecture, seed=0, dtype=torch.float32, **overrides):
    """A model whose values all fit bfloat16 exactly, with no bias at zero and no norm at one."""
    model_type, settings = ARCHITECTURES[architecture]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | overrides))
    perturb(model, seed=seed, scale=0.02)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(dtype)
    return model.eval()


def save_checkpoint(architecture, folder, seed=0, **overrides):
    """Saves `build_model(architecture, seed)` in bfloat16, and returns the folder."""
    build_model(architecture, seed, torch.bfloat16, **overrides).save_pretrained(folder)
    return folder


@torch.no_grad()
def perturb(model, seed=0, fraction=1.0, scale=0.03):
    """Adds noise to a fraction of each trainable parameter, in place. The default moves logprobs by about 0.5."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            noise = torch.randn(parameter.shape, generator=generator) * scale
            chosen = torch.rand(parameter.shape, generator=generator) < fraction
            parameter.add_((noise * chosen).to(parameter))
    return model


@torch.no_grad()
def reference_logprobs(model, prompt_ids, token_ids):
    """The logprob of each sampled token in the model's own forward pass, at temperature 1."""
    ids = torch.tensor([[*prompt_ids, *token_ids]])
    logits = model(input_ids=ids).logits[0, len(prompt_ids) - 1 : -1].float()
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt_ids) :, None]).squeeze(1)
