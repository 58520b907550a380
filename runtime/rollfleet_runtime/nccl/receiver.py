"""The actor that stands in a trainer's NCCL group for the whole fleet. It serves one group, and is then replaced."""

import faulthandler
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rollfleet.errors import InvalidRequestError
from rollfleet.transport import Transport
from rollfleet_runtime.nccl.messages import InitInfo, UpdateInfo

if TYPE_CHECKING:
    from rollfleet_runtime.nccl.incoming import Batch, Incoming

    Receive = Callable[[UpdateInfo, Callable[[Batch], None]], None]

_STDERR = 2


class Receiver:
    """The gateway imports this class, so torch and vLLM are imported only once it runs."""

    def __init__(self, url: str, token: str) -> None:
        from rollfleet.weights.publisher import Publisher

        faulthandler.register(signal.SIGUSR1, _STDERR)
        self._publisher = Publisher(Transport(url, token))
        self._receive: Receive | None = None
        self._incoming: Incoming | None = None
        self._last: dict[int, UpdateInfo] = {}

    def run(self, stall_s: float, method: str, *args: Any) -> Any:
        """A wait inside NCCL cannot be interrupted, so a method that stalls can only show where."""
        faulthandler.dump_traceback_later(stall_s, file=_STDERR)
        try:
            return getattr(self, method)(*args)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def join(self, info: InitInfo, shares_host: bool) -> None:
        from rollfleet_runtime.engine.broadcasts import BroadcastGroup

        self._receive = BroadcastGroup(info, shares_host).receive

    def start(self) -> None:
        from rollfleet_runtime.nccl.incoming import Incoming

        if self._incoming:
            self._incoming.abandon()
        self._incoming = Incoming(lambda tensors: self._publisher.publish(tensors).result())

    def update(self, info: UpdateInfo) -> None:
        if self._receive is None or self._incoming is None:
            raise InvalidRequestError("No update has been started: call /start_weight_update first.")
        self._last[info.src] = info if info.names else self._last.get(info.src, info)
        self._receive(self._last[info.src], self._incoming.add)

    def finish(self) -> int:
        incoming, self._incoming = self._incoming, None
        if incoming is None:
            raise InvalidRequestError("No update has been started, so there is none to finish.")
        return incoming.finish()
