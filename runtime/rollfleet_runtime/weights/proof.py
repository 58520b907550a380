"""Adds the digests of shards up to those of whole tensors."""

from collections.abc import Iterable, Sequence

from rollfleet.errors import WeightsError
from rollfleet.wire.weights import DIGEST_MODULUS, Catalog


def tensor_digests(count: int, shards: Iterable[tuple[Sequence[int], int]]) -> list[int | None]:
    """Adds up (shard, digest) pairs. Copies of a shard count once; a tensor whose copies disagree gives None."""
    sums: list[int | None] = [0] * count
    seen: dict[tuple[int, ...], int] = {}
    for shard, digest in shards:
        place, total = shard[0], sums[shard[0]]
        if tuple(shard) not in seen and total is not None:
            sums[place] = (total + digest) % DIGEST_MODULUS
        if seen.setdefault(tuple(shard), digest) != digest:
            sums[place] = None
    return sums


def prove(
    catalog: Catalog, shards: Iterable[tuple[Sequence[int], int]], expected: Sequence[int], places: Sequence[int] = ()
) -> None:
    """The tensors at `places`, or else all of them."""
    found = tensor_digests(len(catalog.tensors), shards)
    for place in places or range(len(found)):
        if found[place] != expected[place]:
            raise WeightsError(f"{catalog.tensors[place].name} would not match the trainer's digest")
