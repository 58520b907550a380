"""What stock clients read about a server. The fleet answers as one server with one rank."""

import time
from typing import Any, Literal

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from rollfleet.errors import UnavailableError
from rollfleet.manifest import POLICY, PoolSpec
from rollfleet_runtime.compat.engines import ask_all, ask_one, running
from rollfleet_runtime.compat.names import MAX_ADAPTER_NAMES, Names
from rollfleet_runtime.compat.queries import Query, read_query
from rollfleet_runtime.compat.sampling_routes import SESSION_PATH
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.bodies import json_reply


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
            web.get("/metrics", self._metrics),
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

    async def _metrics(self, _: web.Request) -> web.Response:
        """The gauges by which trainers size their load, under vLLM's names."""
        registry = CollectorRegistry()

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"vllm:{name}", meaning, ["engine", *labels], registry=registry)

        size = gauge("cache_config_info", "The size of an engine's KV cache.", "kv_cache_size_tokens")
        usage = gauge("kv_cache_usage_perc", "The share of an engine's KV cache that is in use.")
        samples = gauge("num_requests_running", "Samples that an engine holds.")
        waiting = gauge("num_requests_waiting", "Samples that no engine holds yet.")
        for engine, (tokens, share) in (await ask_all(running(self._fleet), "cache")).items():
            size.labels(engine.name, tokens).set(1)
            usage.labels(engine.name).set(share)
            samples.labels(engine.name).set(len(engine.lane.running))
        waiting.labels("gateway").set(self._fleet.router(POLICY).waiting)
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
