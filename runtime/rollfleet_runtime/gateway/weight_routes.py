"""/v1/weights. Bodies are bounded in size, and only so many are in memory at once."""

import asyncio
import logging
from contextlib import aclosing
from pathlib import Path

import msgspec
from aiohttp import web

from rollfleet.errors import UnavailableError, WeightsError
from rollfleet.wire.weights import MAX_BLOCK_BYTES, MAX_UPDATE_BYTES, NAME_PATTERN, Update
from rollfleet_runtime.gateway.bodies import json_reply
from rollfleet_runtime.weights.service import WeightService

log = logging.getLogger(__name__)

_UPLOAD = f"{{upload:{NAME_PATTERN}}}"
_BLOCK = f"{{block:{NAME_PATTERN}}}"
_VERSION = r"{version:\d{1,18}}"
_BODIES_IN = 12
_BODIES_OUT = 12
_CHUNK = 1 << 20
# A peer that stops for this long gives up its turn.
_STALL_S = 30.0
_BODY_S = 120.0


def weight_routes(weights: WeightService) -> list[web.RouteDef]:
    receiving, sending = asyncio.Semaphore(_BODIES_IN), asyncio.Semaphore(_BODIES_OUT)

    async def describe(request: web.Request) -> web.Response:
        return json_reply(weights.served())

    async def put_block(request: web.Request) -> web.Response:
        limit = weights.upload_limit
        async with receiving:
            payload = await _body(request, MAX_BLOCK_BYTES)
            await weights.uploads.put(request.match_info["upload"], request.match_info["block"], payload, limit)
        return web.Response(status=204)

    async def get_block(request: web.Request) -> web.StreamResponse:
        async with sending:
            block = await weights.uploads.get(request.match_info["upload"], request.match_info["block"])
            if isinstance(block, Path):
                return web.FileResponse(block)
            payload = memoryview(block)
            response = web.StreamResponse()
            response.content_length = len(payload)
            await response.prepare(request)
            for start in range(0, len(payload), _CHUNK):
                await asyncio.wait_for(response.write(payload[start : start + _CHUNK]), _STALL_S)
        return response

    async def publish(request: web.Request) -> web.Response:
        async with receiving:
            try:
                update = msgspec.json.decode(await _body(request, MAX_UPDATE_BYTES), type=Update)
            except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
                raise WeightsError(f"the update is malformed: {error}") from None
        return json_reply(await weights.publish(request.match_info["upload"], update))

    async def abandon(request: web.Request) -> web.Response:
        await weights.uploads.delete(request.match_info["upload"])
        return web.Response(status=204)

    async def rollback(request: web.Request) -> web.Response:
        return json_reply(await weights.rollback(request.match_info["upload"], int(request.match_info["version"])))

    async def export(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/x-tar"})
        try:
            async with aclosing(weights.export(int(request.match_info["version"]))) as chunks:
                async for chunk in chunks:
                    await response.prepare(request)
                    await asyncio.wait_for(response.write(chunk), _STALL_S)
        except Exception as error:
            # Too late for a status. A reply that is cut off cannot be taken for a whole one.
            if response.prepared and request.transport:
                log.warning("The export of version %s was cut off: %r", request.match_info["version"], error)
                request.transport.abort()
            raise
        return response

    return [
        web.get("/v1/weights", describe),
        web.put(f"/v1/weights/uploads/{_UPLOAD}/{_BLOCK}", put_block),
        web.get(f"/v1/weights/uploads/{_UPLOAD}/{_BLOCK}", get_block),
        web.post(f"/v1/weights/uploads/{_UPLOAD}", publish),
        web.delete(f"/v1/weights/uploads/{_UPLOAD}", abandon),
        web.post(f"/v1/weights/versions/{_VERSION}/rollback/{_UPLOAD}", rollback),
        web.get(f"/v1/weights/versions/{_VERSION}/checkpoint", export, allow_head=False),
    ]


async def _body(request: web.Request, limit: int) -> bytes:
    size = request.content_length
    if size is None or size > limit or "Content-Encoding" in request.headers:
        raise WeightsError(f"the body needs a Content-Length of at most {limit} bytes, and no Content-Encoding")
    chunks = []
    try:
        async with asyncio.timeout(_BODY_S):
            while chunk := await request.content.read(_CHUNK):
                chunks.append(chunk)
    except TimeoutError:
        raise UnavailableError(f"a body of {size} bytes did not arrive in {_BODY_S:.0f} s") from None
    return b"".join(chunks)
