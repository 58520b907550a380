"""How weights are described over HTTP and in the store.

Tensors are referred to by their place in the catalog, and their elements are counted in *words*: a word is an element,
except that an eight-byte element is two words.
"""

import uuid
from functools import cached_property
from math import prod
from typing import Annotated, Any

import msgspec

MAX_BLOCK_BYTES = 12 << 20
MAX_BLOCK_CHANGES = 1 << 20
MAX_WHOLE_BLOCK_BYTES = 8 << 20
MAX_BLOCK_REACH = 1 << 30
MAX_UPDATE_BYTES = 16 << 20
MAX_ADAPTER_BYTES = 16 << 30
DIGEST_MODULUS = 1 << 64
NAME_PATTERN = "[0-9a-z][0-9a-z-]{0,63}"

ELEMENT_BYTES = {
    **dict.fromkeys(["bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"], 1),
    **dict.fromkeys(["int16", "uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "float32"], 4),
    **dict.fromkeys(["int64", "uint64", "float64"], 8),
}

Count = Annotated[int, msgspec.Meta(ge=0)]
# Python's `$` lets a final newline through, and JSON Schema has no `\Z`.
Name = Annotated[str, msgspec.Meta(pattern=rf"\A{NAME_PATTERN}\Z", extra_json_schema={"pattern": f"^{NAME_PATTERN}$"})]


def new_upload_name() -> str:
    return uuid.uuid4().hex


class TensorSpec(msgspec.Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ELEMENT_BYTES[self.dtype]

    @property
    def word_bytes(self) -> int:
        return min(ELEMENT_BYTES[self.dtype], 4)

    @property
    def words(self) -> int:
        return self.nbytes // self.word_bytes


class Catalog(msgspec.Struct, kw_only=True, dict=True):
    """The tensors that a fleet serves, under their checkpoint names."""

    tensors: list[TensorSpec]
    tied: dict[str, str] = {}
    """Other names for served tensors."""
    unused: list[str] = []
    """Tensors of the checkpoint that no engine loads."""
    config: dict[str, Any] = {}
    """The model's config.json."""

    @cached_property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.tensors)


class Served(Catalog, kw_only=True):
    """The catalog, and where the fleet's weights stand."""

    version: int
    oldest_version: int
    digests: list[int] | None
    """None until a fleet that started with dummy weights is published to."""
    max_lora_rank: int | None


class Span(msgspec.Struct, frozen=True, array_like=True):
    tensor: Count
    start: Count
    count: Count


class Block(msgspec.Struct, frozen=True, array_like=True):
    """One uploaded file. It covers its spans, laid end to end."""

    name: Name
    size: Count
    spans: tuple[Span, ...]
    changes: Count | None
    """How many words it changes. None: it holds every word."""


class AdapterUpload(msgspec.Struct, frozen=True):
    """A LoRA adapter: PEFT's config, and its safetensors file cut into blocks."""

    upload: Name
    config: dict[str, Any]
    blocks: list[Name]
    size: Count
    sha256: str


class Update(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """Turns an upload into a version. It carries either `digests` and `blocks`, or an `adapter`."""

    base: Count | None = None
    """The version that the blocks were made against. None: they hold every tensor whole."""
    digests: list[Count] | None = None
    blocks: list[Block] = []
    adapter: AdapterUpload | None = None


class Published(msgspec.Struct):
    version: int
    size: int
    """Bytes stored for this version."""
