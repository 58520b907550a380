"""The bodies of vLLM's weight transfer routes. A field that is not here is refused."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from rollfleet.weights.handover.protocol import Dtype

_GIB = 1 << 30


class InitInfo(Struct, forbid_unknown_fields=True):
    master_address: str
    master_port: Annotated[int, Meta(ge=1, le=65_535)]
    rank_offset: Annotated[int, Meta(ge=1, le=4096)]
    world_size: int
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=16, le=8 * _GIB)] = _GIB
    packed_num_buffers: Annotated[int, Meta(ge=1, le=8)] = 2
    nccl_unique_id_b64: None = None
    # These ask for a faster way into an engine's memory, with the same result. Engines here always have their own.
    use_load_plan: bool = False
    metadata: list[Any] | None = None

    def __post_init__(self) -> None:
        if self.world_size != self.rank_offset + 1:
            raise ValueError("the fleet joins as one rank, so world_size must be rank_offset + 1")


class UpdateInfo(Struct, forbid_unknown_fields=True):
    """With no names, it repeats the last one from the same rank."""

    names: list[str] = []
    dtype_names: list[Dtype] = []
    shapes: list[list[Annotated[int, Meta(ge=0, lt=1 << 40)]]] = []
    src: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")


class Init(Struct, forbid_unknown_fields=True):
    init_info: InitInfo


class Finish(Struct, forbid_unknown_fields=True):
    """The fleet numbers its own versions."""

    weight_version: None = None
