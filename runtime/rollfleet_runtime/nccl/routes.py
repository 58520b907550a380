"""vLLM's weight transfer routes. Every failure is a 400: trainers repeat a POST after a 5xx, but not its broadcast."""

import asyncio
import logging
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import Any

import msgspec
import ray
from aiohttp import web
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollfleet.errors import InvalidRequestError, RollfleetError, WeightsError
from rollfleet.manifest.pools import NCCL
from rollfleet.transport import DEFAULT_TIMEOUT_S
from rollfleet.wire.status import POOL_LABEL
from rollfleet_runtime.gateway.bodies import json_reply, read_json
from rollfleet_runtime.nccl.messages import Finish, Init, UpdateInfo
from rollfleet_runtime.nccl.receiver import Receiver

log = logging.getLogger(__name__)

_NAME = "nccl-receiver-"
_PATIENCE_S = 2 * DEFAULT_TIMEOUT_S
# It covers importing vLLM, and ends before vLLM's client gives up on the request.
_JOIN_S = 240.0
# How long before its end a receiver that has stalled prints its stacks.
_LAST_WORDS_S = 20.0


class Broadcasts:
    """The receiver is a named, detached actor, so a trainer's group outlives a gateway."""

    def __init__(self, enabled: bool, url: str, token: str) -> None:
        self._enabled = enabled
        self._access = url, token
        self._replacing = asyncio.Lock()
        self._receiver: Any = None

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/init_weight_transfer_engine", self._init),
            web.post("/shutdown_weight_transfer_engine", self._shut_down),
            web.post("/start_weight_update", self._start),
            web.post("/finish_weight_update", self._finish),
        ]

    async def receive(self, update_info: dict[str, Any]) -> None:
        with _logged("/update_weights"):
            try:
                info = msgspec.convert(update_info, UpdateInfo)
            except msgspec.ValidationError as error:
                raise InvalidRequestError(f"Bad update_info: {error}") from None
            await self._call("update", info)

    async def _init(self, request: web.Request) -> web.Response:
        with _logged(request.path):
            self._require_enabled()
            info = (await read_json(request, Init)).init_info
            info.master_address = own_address(info.master_address, request.remote)
            async with self._replacing:
                self._receiver, shares_host = await asyncio.to_thread(_replace_receiver, *self._access)
            await self._call("join", info, shares_host)
        return json_reply({"message": "Weight transfer initialized"})

    async def _shut_down(self, _: web.Request) -> web.Response:
        self._receiver = None
        await asyncio.to_thread(_end_receivers)
        return json_reply({"message": "Weight transfer shut down"})

    async def _start(self, request: web.Request) -> web.Response:
        with _logged(request.path):
            await self._call("start")
        return json_reply({"message": "Weight update started"})

    async def _finish(self, request: web.Request) -> web.Response:
        with _logged(request.path):
            if request.can_read_body:
                await read_json(request, Finish)
            return json_reply({"message": "Weight update finished", "version": await self._call("finish")})

    def _require_enabled(self) -> None:
        if not self._enabled:
            raise InvalidRequestError("This fleet receives no NCCL broadcast: add `nccl` to its manifest.")

    async def _call(self, method: str, *args: Any) -> Any:
        self._require_enabled()
        receiver = self._receiver or next(iter(await asyncio.to_thread(_receivers)), None)
        if receiver is None:
            raise InvalidRequestError("There is no NCCL group: call /init_weight_transfer_engine first.")
        patience = _JOIN_S if method == "join" else _PATIENCE_S
        try:
            return await asyncio.wait_for(receiver.run.remote(patience - _LAST_WORDS_S, method, *args), patience)
        except TimeoutError:
            cause = f"it was still waiting after {patience:g} s. The gateway's log shows where."
        except RayTaskError as error:
            if not isinstance(error.cause, RollfleetError):
                log.warning("%s", error.traceback_str)
                cause = repr(error.cause)
            elif method == "join":
                cause = str(error.cause)
            else:
                raise WeightsError(str(error.cause)) from None
        except RayError as error:
            cause = str(error)
        # Nobody knows how much of a broadcast was received, so the group cannot be used again.
        if receiver is self._receiver:
            self._receiver = None
        await asyncio.to_thread(ray.kill, receiver)
        raise WeightsError(f"The NCCL receiver failed in `{method}`, and its group is closed: {cause}")


@contextmanager
def _logged(path: str) -> Iterator[None]:
    """A trainer that is waiting in its own end of the group never reads the reply, and vLLM's client hides its text."""
    try:
        yield
    except RollfleetError as error:
        log.warning("POST %s was refused. %s", path, error)
        raise


def own_address(named: str, caller: str | None) -> str:
    """The receiver connects to the address that a trainer names, so a trainer may name only itself."""
    with suppress(ValueError, OSError):
        address, source = ip_address("127.0.0.1" if named == "localhost" else named), ip_address(caller or "")
        if address == source:
            return str(address)
        if source.is_loopback and not address.is_multicast:
            with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
                probe.bind((str(address), 0))  # Only an address of this machine can be bound.
            return str(address)
    raise InvalidRequestError(f"master_address must be the trainer's own IP address, {caller}, not {named[:64]!r}.")


def _receivers() -> list[Any]:
    found = []
    for name in ray.util.list_named_actors():
        with suppress(ValueError):  # It has just ended.
            found += [ray.get_actor(name)] if name.startswith(_NAME) else []
    return found


def _end_receivers() -> None:
    for receiver in _receivers():
        ray.kill(receiver)


def _replace_receiver(url: str, token: str) -> tuple[Any, bool]:
    """The new receiver, and whether it shares its host with others, as it does under `rollfleet up`."""
    pools = {node["NodeID"]: node["Labels"].get(POOL_LABEL) for node in ray.nodes() if node["Alive"]}
    own = [node for node, pool in pools.items() if pool == NCCL]
    if not own and (len(pools) > 1 or any(pools.values())):
        raise InvalidRequestError("The NCCL receiver's pod is not running yet.")
    _end_receivers()
    on_node = NodeAffinitySchedulingStrategy([*own, *pools][0], soft=False)
    name = _NAME + uuid.uuid4().hex
    actor: Any = ray.remote(Receiver).options(name=name, lifetime="detached", num_cpus=0, scheduling_strategy=on_node)
    return actor.remote(url, token), not own
