"""The routes that vLLM's own handlers answer, in the translator, and the sessions that record chats."""

from contextlib import nullcontext
from functools import partial

import msgspec
from aiohttp import web

from rollfleet.errors import InvalidRequestError, UnavailableError
from rollfleet.manifest import POLICY, PoolSpec
from rollfleet.wire.limits import MAX_PROMPTS_PER_CALL
from rollfleet.wire.sessions import SESSIONS_PATH, OpenSession, Segments, Session
from rollfleet_runtime.compat.children import Child
from rollfleet_runtime.compat.messages import Model, Route, Translate
from rollfleet_runtime.compat.names import Names
from rollfleet_runtime.compat.relay import Relay
from rollfleet_runtime.compat.sessions import Sessions
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.bodies import json_reply, read_json

SESSION_PATH = SESSIONS_PATH + "/{session}"

_ROUTES: dict[str, Route] = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    f"{SESSION_PATH}/chat/completions": "chat",
    "/v1/chat/completions/render": "render",
    "/inference/v1/generate": "generate",
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
}
_PASSED_HEADERS = ("X-Request-Id", "X-Session-ID")
_REFUSED_HEADERS = ("X-Vllm-Priority", "X-data-parallel-rank")
_TRANSLATOR_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_MAX_COMPLETION_PROMPTS": str(MAX_PROMPTS_PER_CALL),
    "PYTHONWARNINGS": "ignore",
}


class _Addressed(msgspec.Struct):
    """All that the gateway reads of a body."""

    model: str | None = None
    stream: bool | None = None


class SamplingRoutes:
    def __init__(self, fleet: Fleet, backlog: Backlog, names: Names) -> None:
        self.translator = Child("translator", _TRANSLATOR_ENVIRONMENT)
        self._fleet = fleet
        self._backlog = backlog
        self._names = names
        self._sessions = Sessions()
        self._relays: set[Relay] = set()

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, partial(self._translate, route)) for path, route in _ROUTES.items()),
            web.post(SESSIONS_PATH, self._open_session),
            web.get(SESSION_PATH, self._trajectory),
            web.delete(SESSION_PATH, self._close_session),
        ]

    def abort_policy(self) -> None:
        for relay in self._relays:
            if relay.pool == POLICY:
                relay.abort()

    async def _translate(self, route: Route, request: web.Request) -> web.StreamResponse:
        if self._backlog.full:
            raise UnavailableError("The gateway's queue is full. Send this again later.")
        for header in _REFUSED_HEADERS:
            if header in request.headers:
                raise InvalidRequestError(f"Rollfleet does not support the header {header}. Leave it out.")
        addressed = await read_json(request, _Addressed)
        name, pool = self._names.resolve(addressed.model, self._fleet.pools)
        # HTTP lets a header hold bytes that are not text.
        headers = {key: ascii(request.headers[key])[1:-1] for key in _PASSED_HEADERS if key in request.headers}
        order = Translate(0, route, self._model(pool), name, await request.read(), headers, None)
        session_name = request.match_info.get("session")
        # What an agent asks of a judge is no part of its trajectory.
        with self._sessions.turn(session_name) if session_name and pool.name == POLICY else nullcontext() as session:
            if session is not None:
                order.histories = session.histories()
                order.headers.setdefault("X-Session-ID", session.name)
            relay = Relay(self._fleet, pool.name, self._backlog, self.translator, bool(addressed.stream), session)
            self._relays.add(relay)
            try:
                return await relay.run(request, order)
            finally:
                self._relays.remove(relay)

    def _model(self, pool: PoolSpec) -> Model:
        arguments = dict(pool.engine_args)
        if pool.name == POLICY and self._fleet.weights.revision:
            arguments["revision"] = self._fleet.weights.revision
        # An engine may have fitted it to its memory.
        if limits := self._fleet.limits.get(pool.name):
            arguments["max_model_len"] = limits.max_model_len
        return Model(pool.model, msgspec.json.encode(arguments))

    async def _open_session(self, request: web.Request) -> web.Response:
        asked = await read_json(request, OpenSession) if request.body_exists else OpenSession()
        name = self._sessions.open(asked.ttl).name
        return json_reply(Session(name, f"{request.scheme}://{request.host}{SESSIONS_PATH}/{name}"))

    async def _trajectory(self, request: web.Request) -> web.Response:
        return json_reply(Segments(self._sessions.get(request.match_info["session"]).segments()))

    async def _close_session(self, request: web.Request) -> web.Response:
        self._sessions.close(request.match_info["session"])
        return web.Response(status=204)
