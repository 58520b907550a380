"""Models with real shapes and random weights, so that a benchmark needs no download."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_QWEN3 = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
SHAPES = {
    "8B": _QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "0.6B": _QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "tiny": {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 40_960},
}
# As many tensors as Qwen3-30B-A3B, and 2% of its size.
SHAPES["experts"] = SHAPES["tiny"] | {"num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 256}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton attention and decode-only graphs need no compiled extension and no minutes of torch.compile.
ENGINE_ARGS = {"skip_tokenizer_init": True} | (
    {"attention_backend": "TRITON_ATTN", "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    if DEVICE == "cuda"
    else {"enforce_eager": True}
)


@torch.no_grad()
def random_model(size, device=DEVICE):
    config = AutoConfig.for_model("qwen3_moe" if "num_experts" in SHAPES[size] else "qwen3", **SHAPES[size])
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_checkpoint(size, folder):
    """Saves a model with no tokenizer, and returns the folder."""
    random_model(size).save_pretrained(folder)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
    return folder


def _chosen(count, share, device):
    """Each index with the chance `share`. Drawing the gaps costs less than a draw for every index."""
    gaps = torch.empty(int(1.1 * share * count) + 100, dtype=torch.float64, device=device).geometric_(share)
    index = gaps.long().clamp_(min=1).cumsum(0) - 1
    return index[index < count]


@torch.no_grad()
def change(tensors, share):
    """Moves a share of each tensor's elements by one to three units in the last place, as small steps do."""
    for tensor in tensors:
        for part in tensor.view(-1).view(torch.int16).split(1 << 26):
            chosen = slice(None) if share == 1 else _chosen(len(part), share, part.device)
            part[chosen] ^= torch.randint_like(part[chosen], 1, 4)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
