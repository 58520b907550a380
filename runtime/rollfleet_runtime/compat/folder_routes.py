"""Adapters and checkpoints that a trainer has saved to a shared folder. Each becomes the next version."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

import msgspec
from aiohttp import web

from rollfleet.errors import InvalidRequestError, UnavailableError
from rollfleet.transport import DEFAULT_TIMEOUT_S
from rollfleet.weights.sources.folder import ADAPTER_CONFIG, holds_adapter
from rollfleet.wire.failure import Failure
from rollfleet_runtime.compat.children import Child
from rollfleet_runtime.compat.folders import shared_folder
from rollfleet_runtime.compat.messages import Answer, FromChild, Publish
from rollfleet_runtime.compat.names import Names
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.bodies import json_reply, read_json

Receiver = Callable[[dict[str, Any]], Awaitable[None]]

_PATIENCE_S = 4 * DEFAULT_TIMEOUT_S
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_Path = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class LoadAdapter(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: _Name
    lora_path: _Path
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class UnloadAdapter(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: _Name
    lora_int_id: None = None


class UpdateWeights(msgspec.Struct, forbid_unknown_fields=True):
    weight_dir: _Path | None = None
    update_info: dict[str, Any] | None = None


class FolderRoutes:
    def __init__(
        self, fleet: Fleet, names: Names, shared_paths: Sequence[str], publisher: Child, receive: Receiver | None
    ) -> None:
        self._fleet = fleet
        self._names = names
        self._shared_paths = shared_paths
        self._publisher = publisher
        self._receive = receive
        self._order = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/load_lora_adapter", self._load_adapter),
            web.post("/v1/unload_lora_adapter", self._unload_adapter),
            web.post("/update_weights", self._update_weights),
        ]

    async def _load_adapter(self, request: web.Request) -> web.Response:
        asked = await read_json(request, LoadAdapter)
        name = asked.lora_name
        if asked.is_3d_lora_weight:
            raise InvalidRequestError("Rollfleet does not support `is_3d_lora_weight`. Leave it out.")
        if name in self._names.of_pools(self._fleet.pools):
            raise InvalidRequestError(f"`{name}` already names a pool or its model. Give the adapter another name.")
        async with self._order:
            # The same request again is a retry after a lost reply.
            if self._names.adapters.get(name, asked.lora_path) != asked.lora_path and not asked.load_inplace:
                raise InvalidRequestError(f"The adapter `{name}` is already loaded. Set load_inplace to replace it.")
            await self._publish(asked.lora_path, adapter=True)
            await asyncio.to_thread(self._names.add, name, asked.lora_path)
        return web.Response(text=f"The adapter {name} is loaded.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        """Only the name goes. Weights change by a publish or a rollback."""
        name = (await read_json(request, UnloadAdapter)).lora_name
        async with self._order:
            await asyncio.to_thread(self._names.remove, name)
        return web.Response(text=f"The adapter {name} is unloaded.")

    async def _update_weights(self, request: web.Request) -> web.Response:
        asked = await read_json(request, UpdateWeights)
        if asked.weight_dir is not None and asked.update_info is None:
            async with self._order:
                version = await self._publish(asked.weight_dir, adapter=False)
            return json_reply({"message": "Weights updated", "version": version})
        if asked.weight_dir is not None or asked.update_info is None or self._receive is None:
            broadcast = ", or `update_info`" if self._receive else ". This fleet receives no NCCL broadcast"
            raise InvalidRequestError(f"Give `weight_dir`, a checkpoint folder inside sharedPaths{broadcast}.")
        await self._receive(asked.update_info)
        return json_reply({"message": "Weights updated"})

    async def _publish(self, named: str, adapter: bool) -> int:
        folder = await asyncio.to_thread(shared_folder, named, self._shared_paths)
        if await asyncio.to_thread(holds_adapter, folder) != adapter:
            mistake = f"has no {ADAPTER_CONFIG}" if adapter else "holds an adapter: send it to /v1/load_lora_adapter"
            raise InvalidRequestError(f"{named} {mistake}.")
        answers: asyncio.Queue[FromChild | UnavailableError] = asyncio.Queue()
        await self._publisher.start()
        with self._publisher.exchange(answers.put_nowait) as number:
            self._publisher.send(Publish(number, str(folder)))
            try:
                answer = await asyncio.wait_for(answers.get(), _PATIENCE_S)
            except TimeoutError:
                self._publisher.stop()
                raise UnavailableError(f"Publishing {named} took more than {_PATIENCE_S:g} s.") from None
        if isinstance(answer, UnavailableError):
            raise answer
        assert isinstance(answer, Answer)
        if answer.status != web.HTTPOk.status_code:
            raise msgspec.json.decode(answer.body, type=Failure).error()
        return int(answer.body)
