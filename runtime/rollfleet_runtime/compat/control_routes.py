"""Pausing the policy, and resetting caches.

A pause holds the router, so it also covers engines that join later. Publishing needs no pause: these routes are for
trainers that expect one.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Literal

from aiohttp import web

from rollfleet.errors import UnavailableError
from rollfleet.manifest import POLICY
from rollfleet.transport import DEFAULT_TIMEOUT_S
from rollfleet_runtime.compat.engines import ask_all, running
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.bodies import json_reply
from rollfleet_runtime.gateway.queries import Query, read_query

_PAUSED = "the policy was paused by POST /pause, and waits for POST /resume"
_POLL_S = 0.02


class PauseQuery(Query):
    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True


class ResetQuery(Query):
    reset_running_requests: bool = False
    reset_external: bool = False


class ControlRoutes:
    def __init__(self, fleet: Fleet, abort: Callable[[], None]) -> None:
        self._fleet = fleet
        self._router = fleet.router(POLICY)
        self._abort = abort
        self._order = asyncio.Lock()
        self._frozen = False

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/pause", self._pause),
            web.post("/resume", self._resume),
            web.get("/is_paused", self._is_paused),
            web.post("/reset_prefix_cache", self._reset_prefix_cache),
            *(web.post(f"/{name}", partial(self._reset, name)) for name in ("reset_mm_cache", "reset_encoder_cache")),
        ]

    async def _pause(self, request: web.Request) -> web.Response:
        asked = await read_query(request, PauseQuery)
        async with self._order:
            self._router.hold(_PAUSED)
        if asked.mode == "abort":
            self._abort()
        elif asked.mode == "wait":
            await self._let_samples_finish()
        async with self._order:
            if _PAUSED in self._router.holds:
                self._frozen = True
                await ask_all(running(self._fleet), "pause", asked.clear_cache)
        return json_reply({"status": "paused"})

    async def _let_samples_finish(self) -> None:
        try:
            async with asyncio.timeout(DEFAULT_TIMEOUT_S):
                while self._router.holds == {_PAUSED} and not self._frozen:
                    if not any(engine.lane.running for engine in running(self._fleet)):
                        return
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise UnavailableError(f"Samples were still running after {DEFAULT_TIMEOUT_S:g} s.") from None

    async def _resume(self, request: web.Request) -> web.Response:
        await read_query(request, Query)
        async with self._order:
            # Engines that are held for another reason, such as sleep, resume when that ends.
            if self._router.holds == {_PAUSED}:
                await ask_all(running(self._fleet), "resume")
            self._frozen = False
            self._router.release(_PAUSED)
        return json_reply({"status": "resumed"})

    async def _is_paused(self, _: web.Request) -> web.Response:
        return json_reply({"is_paused": _PAUSED in self._router.holds})

    async def _reset_prefix_cache(self, request: web.Request) -> web.Response:
        asked = await read_query(request, ResetQuery)
        arguments = (asked.reset_running_requests, asked.reset_external)
        answers = await ask_all(running(self._fleet, None), "reset_prefix_cache", *arguments)
        return json_reply({"success": all(answers.values())})

    async def _reset(self, method: str, request: web.Request) -> web.Response:
        await read_query(request, Query)
        await ask_all(running(self._fleet, None), method)
        return web.Response()
