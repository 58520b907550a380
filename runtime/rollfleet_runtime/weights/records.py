"""What a weight store holds, besides blocks. Changing any of these changes the store's format.

store.json                  Identity
versions/NUMBER.json        Entry; writing it is what makes a version exist
snapshots/NUMBER.json       Entry of the same weights as that version, whole
uploads/NAME/manifest       Manifest
uploads/NAME/BLOCK          see `rollfleet.weights.codec`
"""

import msgspec

from rollfleet.wire.weights import AdapterUpload, Block, Catalog

FORMAT = 1
MANIFEST = "manifest"


class Identity(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    model: str
    revision: str | None
    catalog: Catalog
    digests: list[int] | None
    """Of version 0. None for dummy weights."""


class Manifest(msgspec.Struct, kw_only=True):
    digests: list[int]
    """Of every tensor, once the blocks are applied."""
    blocks: list[Block] = []
    adapter: AdapterUpload | None = None


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    upload: str
    parent: int
    """The last version before this one that changed a tensor, or 0."""
    size: int
    """Bytes of its blocks, the adapter aside."""
    whole: bool = False
    adapter_upload: str | None = None

    @property
    def uploads(self) -> set[str]:
        return {self.upload, self.adapter_upload or self.upload}
