"""What can be known about an update without reading its blocks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from rollfleet.errors import WeightsError
from rollfleet.wire import weights as wire
from rollfleet.wire.weights import AdapterUpload, Block, Catalog, Span
from rollfleet_runtime.weights.records import Manifest


def check_manifest(manifest: Manifest, catalog: Catalog, stored: Mapping[str, int]) -> None:
    """Blocks must be there, be of bounded size once decoded, and touch each word at most once."""
    if len(manifest.digests) != len(catalog.tensors) or max(manifest.digests, default=0) >= wire.DIGEST_MODULUS:
        raise WeightsError(f"an update needs a 64-bit digest for each of the {len(catalog.tensors)} served tensors")
    if len({block.name for block in manifest.blocks}) != len(manifest.blocks):
        raise WeightsError("a block is listed twice")
    spans: dict[int, list[Span]] = defaultdict(list)
    for block in manifest.blocks:
        if stored.get(block.name) != block.size or not block.size:
            raise WeightsError(f"block {block.name} is missing, or does not have the {block.size} bytes listed")
        _check_block(block, catalog)
        for span in block.spans:
            spans[span.tensor].append(span)
    for place, parts in spans.items():
        if any(a.start + a.count > b.start for a, b in pairwise(sorted(parts, key=lambda span: span.start))):
            raise WeightsError(f"parts of {catalog.tensors[place].name} were sent twice")


def check_adapter(adapter: AdapterUpload, upload: str, stored: Mapping[str, int]) -> None:
    if adapter.size > wire.MAX_ADAPTER_BYTES:
        raise WeightsError(f"the adapter is larger than the limit of {wire.MAX_ADAPTER_BYTES >> 30} GiB")
    there = adapter.upload == upload and all(name in stored for name in adapter.blocks)
    if not there or sum(stored[name] for name in adapter.blocks) != adapter.size:
        raise WeightsError(f"the adapter's blocks are missing, or do not have the {adapter.size} bytes listed")


def is_whole(blocks: Sequence[Block], catalog: Catalog) -> bool:
    """Whether checked blocks give every word, so that they need no base."""
    given = sum(span.count for block in blocks if block.changes is None for span in block.spans)
    return given == sum(spec.words for spec in catalog.tensors)


def _check_block(block: Block, catalog: Catalog) -> None:
    for span in block.spans:
        if span.tensor >= len(catalog.tensors):
            raise WeightsError(f"block {block.name} names tensor {span.tensor}, which is not served")
        if not span.count or span.start + span.count > catalog.tensors[span.tensor].words:
            raise WeightsError(f"block {block.name} reaches outside {catalog.tensors[span.tensor].name}")
    widths = {catalog.tensors[span.tensor].word_bytes for span in block.spans}
    if len(widths) != 1:
        raise WeightsError(f"block {block.name} must cover tensors of one word size")
    reach = sum(span.count for span in block.spans)
    if block.changes is None:
        fits = reach * widths.pop() <= wire.MAX_WHOLE_BLOCK_BYTES
    else:
        fits = 0 < block.changes <= min(wire.MAX_BLOCK_CHANGES, reach) and reach <= wire.MAX_BLOCK_REACH
    if not fits:
        raise WeightsError(f"block {block.name} is empty, or past the limit on a block's decoded size")
