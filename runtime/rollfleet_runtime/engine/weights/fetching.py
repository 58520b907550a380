"""Reads an upload's files from the gateway."""

from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from rollfleet.errors import UnavailableError

_SILENCE_S = 60.0
_ATTEMPTS = 3
# The token must not go to a proxy that was set for model downloads.
_OPENER = build_opener(ProxyHandler({}))


def fetch(url: str, token: str, upload: str, name: str) -> bytes:
    request = Request(f"{url}/v1/weights/uploads/{upload}/{name}", headers={"Authorization": f"Bearer {token}"})
    for _ in range(_ATTEMPTS):
        try:
            with _OPENER.open(request, timeout=_SILENCE_S) as response:
                content: bytes = response.read()
                return content
        except (OSError, HTTPException) as error:
            cause = error.read().decode(errors="replace") if isinstance(error, HTTPError) else repr(error)
    raise UnavailableError(f"cannot fetch weights from the gateway: {cause}")
