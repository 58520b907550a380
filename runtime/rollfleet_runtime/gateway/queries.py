"""Query strings. A parameter that a route does not know is refused."""

import msgspec
from aiohttp import web

from rollfleet.errors import InvalidRequestError


class Query(msgspec.Struct, forbid_unknown_fields=True):
    pass


async def read_query[T](request: web.Request, shape: type[T]) -> T:
    if (await request.read()).strip() not in (b"", b"{}"):
        raise InvalidRequestError(f"{request.path} takes no body. Its arguments go in the query string.")
    try:
        return msgspec.convert(dict(request.query), shape, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"Bad query string: {error}") from None
