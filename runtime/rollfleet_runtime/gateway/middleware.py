"""What every route passes through: the token check, and errors turned into JSON."""

import hmac
from base64 import b64decode
from collections.abc import Mapping
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollfleet.errors import AuthenticationError, InvalidRequestError, RollfleetError, TooLargeError
from rollfleet.wire.failure import ErrorReply, Failure
from rollfleet.wire.status import OPERATOR_HEADER
from rollfleet_runtime.gateway.bodies import json_reply

OPEN_PATHS = ("/healthz", "/readyz")
_NO_ROUTE = "there is no such route. Check the fleet's URL; GET /openapi.json lists the routes."


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RollfleetError as error:
        reply = json_reply(ErrorReply(Failure.of(error)), error.status)
    except web.HTTPClientError as error:
        kind = TooLargeError if error.status == TooLargeError.status else InvalidRequestError
        problem = _NO_ROUTE if error is request.match_info.http_exception else error.text
        reply = json_reply(ErrorReply(Failure.of(kind(f"{request.method} {request.path}: {problem}"))), error.status)
    if reply.status == AuthenticationError.status:
        reply.headers["WWW-Authenticate"] = 'Bearer, Basic realm="rollfleet"'
    elif reply.status == web.HTTPServiceUnavailable.status_code:
        reply.headers["Retry-After"] = "1"
    return reply


@dataclass(frozen=True, repr=False)
class RoleTokens:
    """The tokens of those who are not clients. A role without one does not exist."""

    # Opens /metrics and nothing else.
    metrics: str | None = None
    # Changing the pools needs it too, since engine arguments can run any code.
    operator: str | None = None


def require_token(token: str, own_tokens: Mapping[str, str | None] | None = None) -> Middleware:
    """`own_tokens` holds, by path, a second token that opens that path alone."""
    own_tokens = own_tokens or {}

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = _offered_token(request)
        if request.path in OPEN_PATHS or _is(offered, token) or _is(offered, own_tokens.get(request.path)):
            return await handler(request)
        raise AuthenticationError("The token is missing or wrong. Send it as a Bearer token or a Basic password.")

    return check


def operator_only(token: str | None, handler: Handler) -> Handler:
    async def check(request: web.Request) -> web.StreamResponse:
        if not _is(request.headers.get(OPERATOR_HEADER, "").encode(errors="replace"), token):
            raise AuthenticationError(
                "The clients' token cannot change the pools. On Kubernetes, edit the RolloutCluster. "
                f"Under `rollfleet up`, send the state folder's operator-token in {OPERATOR_HEADER}."
            )
        return await handler(request)

    return check


def _is(offered: bytes, token: str | None) -> bool:
    return hmac.compare_digest(offered, token.encode()) if token else False


def _offered_token(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode(errors="replace")
    try:
        return b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
