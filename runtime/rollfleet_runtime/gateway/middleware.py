"""What every route passes through: the token check, and errors turned into JSON."""

import hmac
from base64 import b64decode

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollfleet.errors import AuthenticationError, InvalidRequestError, RollfleetError, TooLargeError
from rollfleet.wire.failure import ErrorReply, Failure
from rollfleet_runtime.gateway.bodies import json_reply

OPEN_PATHS = ("/healthz", "/readyz")


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RollfleetError as error:
        reply = json_reply(ErrorReply(Failure.of(error)), error.status)
    except web.HTTPClientError as error:
        kind = TooLargeError if error.status == TooLargeError.status else InvalidRequestError
        reply = json_reply(ErrorReply(Failure.of(kind(f"{request.method} {request.path}: {error.text}"))), error.status)
    if reply.status == AuthenticationError.status:
        reply.headers["WWW-Authenticate"] = 'Bearer, Basic realm="rollfleet"'
    elif reply.status == web.HTTPServiceUnavailable.status_code:
        reply.headers["Retry-After"] = "1"
    return reply


def require_token(token: str) -> Middleware:
    expected = token.encode()

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in OPEN_PATHS and not hmac.compare_digest(_offered_token(request), expected):
            raise AuthenticationError("The token is missing or wrong. Send it as a Bearer token or a Basic password.")
        return await handler(request)

    return check


def _offered_token(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode(errors="replace")
    try:
        return b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
