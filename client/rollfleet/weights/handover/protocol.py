"""What a trainer and its receiver say to each other, over a Unix socket. It needs no torch.

trainer                     receiver
Hello                    >
Begin                    >
                         <  Want
Open                     >
                         <  Opened                once
Filled, ..., End         >
                         <  Freed, ...            one for each Filled
                         <  Released              left out if the weights were refused
                         <  Published or Refused
"""

import socket
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from rollfleet.errors import InvalidRequestError, UnavailableError
from rollfleet.wire.failure import Failure

ROUTE = "/v1/handover"
# The trainer fills one slot of the bucket while the receiver reads the other.
SLOTS = 2
SLOT_BYTES = 128 << 20
ALIGNMENT = 256
# Together these keep a message within what a socket takes in one piece.
MAX_PIECES = 128
MAX_NAME = 512
MAX_MESSAGE_BYTES = 128 << 10

Size = Annotated[int, Meta(ge=0)]
Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2",
    "int64", "int32", "int16", "int8", "uint8", "bool",
]  # fmt: skip


class ReceiverWanted(Struct):
    """The body of a POST to `ROUTE`."""

    hostname: Annotated[str, Meta(max_length=255)]


class Invitation(Struct):
    """The reply. An abstract socket has no file permissions, so the trainer shows the secret when it connects."""

    socket: str
    secret: str

    @property
    def address(self) -> str:
        return f"\0{self.socket}"


class Piece(Struct, array_like=True):
    """The next `size` bytes of a tensor, at `offset` in a slot."""

    name: Annotated[str, Meta(max_length=MAX_NAME)]
    dtype: Dtype
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, lt=1 << 40)], ...], Meta(max_length=8)]
    offset: Annotated[int, Meta(ge=0, multiple_of=ALIGNMENT)]
    size: Size


class Message(Struct, tag=True): ...


class Hello(Message):
    secret: bytes


class Begin(Message):
    snapshot: Annotated[str, Meta(max_length=16)]


class Want(Message): ...


class Open(Message):
    gpu: str | None


class Opened(Message):
    """Carries a CUDA IPC handle, or comes with the file descriptor of shared memory."""

    slot_bytes: int
    handle: bytes


class Filled(Message):
    slot: Annotated[int, Meta(ge=0, lt=SLOTS)]
    pieces: list[Piece]


class Freed(Message): ...


class End(Message): ...


class Released(Message): ...


class Published(Message):
    version: int


class Refused(Message):
    failure: Failure


class Link:
    """One end of the socket. `peer` names the other in errors."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.connection = connection
        self._peer = peer

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        try:
            socket.send_fds(self.connection, [msgspec.msgpack.encode(message)], descriptors)
        except OSError as error:
            raise self._lost(error) from error

    def receive(self, expected: Any, descriptors: list[int] | None = None) -> Any:
        """The next message, which must be of the `expected` type or union. Unwanted descriptors are not accepted."""
        try:
            if descriptors is None:
                data = self.connection.recv(MAX_MESSAGE_BYTES)
            else:
                data, descriptors[:], _, _ = socket.recv_fds(self.connection, MAX_MESSAGE_BYTES, 1)
        except OSError as error:
            raise self._lost(error) from error
        if not data:
            raise self._lost("it closed the connection")
        try:
            return msgspec.msgpack.decode(data, type=expected)
        except msgspec.DecodeError as error:
            raise InvalidRequestError(f"{self._peer} sent a message that is not valid here: {error}") from error

    def _lost(self, cause: object) -> UnavailableError:
        return UnavailableError(f"the hand-over lost {self._peer}: {cause}")


def unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
