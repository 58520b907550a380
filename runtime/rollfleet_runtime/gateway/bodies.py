"""JSON bodies, in and out."""

import codecs

import msgspec
from aiohttp import web

from rollfleet.errors import InvalidRequestError, TooLargeError
from rollfleet.wire.limits import MAX_BODY_BYTES


async def read_json[T](request: web.Request, shape: type[T]) -> T:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise TooLargeError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.")
    try:
        return msgspec.json.decode((await request.read()).removeprefix(codecs.BOM_UTF8), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"Bad body: {error}") from None


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
