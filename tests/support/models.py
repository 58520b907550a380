"""A tiny random checkpoint with a tokenizer."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.architectures import VOCABULARY, save_checkpoint

_CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def tiny_checkpoint(folder, seed=0, **config):
    """A two-layer Qwen3 in bfloat16, with `byte_tokenizer`."""
    save_checkpoint("dense", folder, seed, **config)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    """A token for each byte. The rest of the vocabulary is pairs of letters, which encoding never produces."""
    pairs = [first + second for first in "abcdefghijklmnop" for second in "abcdefghijklmnop"]
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs][:VOCABULARY]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=_CHAT_TEMPLATE
    )
