"""An untrained model, small enough to learn a task in a minute or two on one core."""

import string
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

END = "<end>"
TOKENS = [END, *string.digits, *string.ascii_letters, *" .,:?"]


def save_tiny_model(folder: Path) -> Path:
    characters = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, unk_token="?"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    characters.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=END, chat_template=template).save_pretrained(folder)

    config = Qwen3Config(
        vocab_size=len(TOKENS),
        eos_token_id=TOKENS.index(END),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
    )
    torch.manual_seed(0)
    Qwen3ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return folder
