"""Tiny random checkpoints with tokenizers."""

from itertools import count, islice, product

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.architectures import VOCABULARY, build_model, save_checkpoint

NAN_TOKEN = 511

_CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def tiny_checkpoint(folder, seed=0, **config):
    """A two-layer Qwen3 in bfloat16, with `byte_tokenizer`."""
    save_checkpoint("dense", folder, seed, **config)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer(size=VOCABULARY):
    """A token for each byte. The rest of the vocabulary is runs of letters, which encoding never produces."""
    runs = ("".join(run) for length in count(2) for run in product("abcdefghijklmnop", repeat=length))
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *islice(runs, size)][:size]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=_CHAT_TEMPLATE
    )


def reward_checkpoint(folder):
    """Saves a model with two scores, and returns it."""
    config = build_model("dense").config
    config.num_labels, config.pad_token_id = 2, 0
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    model.bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.float().eval()


def vision_checkpoint(folder):
    """Saves a LLaVA whose embedding of `NAN_TOKEN` is NaN, and returns it. It never samples that token."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=16),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=VOCABULARY + 64, initializer_range=0.05),
        image_token_index=VOCABULARY,
        image_seq_length=4,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.LlavaForConditionalGeneration(config)
        # Feature 0 is then positive at every token of text, and alone decides that token's logit.
        model.get_input_embeddings().weight[:, 0] = 0.05
        for layer in model.model.language_model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[NAN_TOKEN] = 0
        model.lm_head.weight[NAN_TOKEN, 0] = -1e4
        model.get_input_embeddings().weight[NAN_TOKEN] = torch.nan
        for layer in (model.model.multi_modal_projector.linear_1, model.model.multi_modal_projector.linear_2):
            layer.weight *= 5
    model.bfloat16().save_pretrained(folder)
    # vLLM expects the names that transformers 4 wrote.
    saved = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): saved[name].clone() for name in saved}
    save_file(renamed, folder / "model.safetensors")
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return model.float().eval()
