"""What an engine's actor and its ranks tell each other. vLLM carries these as msgpack bytes."""

import msgspec

from rollfleet.wire.weights import Catalog

# One id for every version's adapter, so that a running sample moves to the next one like it moves to new weights.
ADAPTER_ID = 1
ADAPTER_NAME = "policy"

Shard = tuple[int, ...]


class Loaded(msgspec.Struct):
    """What a rank loaded. Its catalog has only the tensors that it uses."""

    catalog: Catalog
    revision: str | None


class Fit(msgspec.Struct):
    """Whether a rank can patch a catalog's tensors."""

    doubt: str | None
    shards: list[Shard] = []


class Setup(msgspec.Struct):
    catalog: Catalog
    patching: bool
    url: str
    token: str


class Held(msgspec.Struct):
    """The shards whose digests a rank reports, and where its host's other ranks find the host copy."""

    shards: list[Shard]
    digests: list[int]
    host_copies: dict[str, str] = {}


class Outcome(msgspec.Struct):
    """How a rank's background work ended."""

    digests: list[int] = []
    unmatched_modules: list[str] = []
    refusal: str | None = None
    """The upload's fault."""
    failure: str | None = None
    """The engine's fault."""
