"""What stock clients read about a server. The fleet answers as one server with one rank."""

import time
from typing import Any, Literal

from aiohttp import web

from rollfleet.errors import UnavailableError
from rollfleet.manifest import PoolSpec
from rollfleet_runtime.compat.engines import ask_one
from rollfleet_runtime.compat.names import MAX_ADAPTER_NAMES, Names
from rollfleet_runtime.compat.sampling_routes import SESSION_PATH
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.bodies import json_reply
from rollfleet_runtime.gateway.queries import Query, read_query


class FormatQuery(Query):
    config_format: Literal["text", "json"] = "text"


class WorldSizeQuery(Query):
    include_dp: bool = True


class InformationRoutes:
    def __init__(self, fleet: Fleet, names: Names, max_lora_rank: int | None, receives_broadcasts: bool) -> None:
        self._fleet = fleet
        self._names = names
        self._max_lora_rank = max_lora_rank
        self._receives_broadcasts = receives_broadcasts
        self._started = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/v1/models", self._models),
            web.get(f"{SESSION_PATH}/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.get("/version", self._version),
            web.get("/server_info", self._server_info),
            web.get("/get_world_size", self._world_size),
            web.get("/weight_info", self._weight_info),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        if problem := self._fleet.problem():
            raise UnavailableError(problem)
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        cards = [self._card(name, pool) for name, pool in self._names.listed(self._fleet.pools).items()]
        return json_reply({"object": "list", "data": cards})

    async def _model(self, request: web.Request) -> web.Response:
        return json_reply(self._card(*self._names.resolve(request.match_info["name"], self._fleet.pools)))

    def _card(self, name: str, pool: PoolSpec) -> dict[str, Any]:
        limits = self._fleet.limits.get(pool.name)
        folder = self._names.adapters.get(name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "rollfleet",
            "root": folder or pool.model,
            "parent": folder and self._names.resolve(None, self._fleet.pools)[0],
            "max_model_len": limits and limits.max_model_len,
            "permission": [],
        }

    async def _version(self, _: web.Request) -> web.Response:
        return json_reply({"version": await ask_one(self._fleet, "version")})

    async def _server_info(self, request: web.Request) -> web.Response:
        """An engine's configuration, but for what trainers read to learn what the server can do."""
        asked = await read_query(request, FormatQuery)
        config = await ask_one(self._fleet, "configuration")
        config["weight_transfer_config"] = {"backend": "nccl"} if self._receives_broadcasts else None
        if config["lora_config"]:
            config["lora_config"] |= {"max_loras": MAX_ADAPTER_NAMES, "max_lora_rank": self._max_lora_rank}
        shown = config if asked.config_format == "json" else str(config)
        return json_reply({"vllm_config": shown, "vllm_env": {}, "system_env": {}})

    async def _world_size(self, request: web.Request) -> web.Response:
        """Trainers size their NCCL group by it, and no engine's rank joins that."""
        await read_query(request, WorldSizeQuery)
        return json_reply({"world_size": 1})

    async def _weight_info(self, _: web.Request) -> web.Response:
        return json_reply({"weight_version": str(self._fleet.weights.version)})
