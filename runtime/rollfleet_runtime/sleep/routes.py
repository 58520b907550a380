"""/sleep, /wake_up and /is_sleeping, with vLLM's arguments and `pool`. Without one they act on every pool."""

import asyncio
from typing import Literal

from aiohttp import web

from rollfleet.errors import InvalidRequestError
from rollfleet_runtime.gateway.bodies import json_reply
from rollfleet_runtime.gateway.queries import Query, read_query
from rollfleet_runtime.sleep.pools import TAGS, Sleep


class PoolQuery(Query):
    pool: str | None = None


class SleepQuery(PoolQuery):
    level: Literal[1, 2] = 1
    mode: Literal["keep"] = "keep"


class WakeQuery(PoolQuery):
    tags: str = ""


def sleep_routes(sleep: Sleep, enabled: bool) -> list[web.RouteDef]:
    async def fall_asleep(request: web.Request) -> web.Response:
        asked = await read_query(request, SleepQuery)
        if not enabled:
            raise InvalidRequestError("This fleet cannot sleep: set sleepMode: true in its manifest.")
        await asyncio.shield(sleep.sleep(sleep.pools(asked.pool), asked.level))
        return web.Response()

    async def wake_up(request: web.Request) -> web.Response:
        asked = await read_query(request, WakeQuery)
        named = set(request.query.getall("tags", TAGS))
        if unknown := named - TAGS:
            raise InvalidRequestError(f"There is no tag {min(unknown)!r}. The tags are: {', '.join(sorted(TAGS))}.")
        await asyncio.shield(sleep.wake(sleep.pools(asked.pool), [tag for tag in TAGS if tag in named]))
        return web.Response()

    async def is_sleeping(request: web.Request) -> web.Response:
        asked = await read_query(request, PoolQuery)
        return json_reply({"is_sleeping": sleep.is_sleeping(sleep.pools(asked.pool))})

    return [web.post("/sleep", fall_asleep), web.post("/wake_up", wake_up), web.get("/is_sleeping", is_sleeping)]
