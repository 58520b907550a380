"""Reads an upload's files from the gateway."""

import time
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from rollfleet.errors import UnavailableError

_SILENCE_S = 60.0
# Enough to ride out a short outage of the store, which would otherwise cost every engine at once.
_PAUSES_S = (0, 0.1, 0.5, 2, 5)
# The token must not go to a proxy that was set for model downloads.
_OPENER = build_opener(ProxyHandler({}))


def fetch(url: str, token: str, upload: str, name: str) -> bytes:
    request = Request(f"{url}/v1/weights/uploads/{upload}/{name}", headers={"Authorization": f"Bearer {token}"})
    for pause in _PAUSES_S:
        time.sleep(pause)
        try:
            with _OPENER.open(request, timeout=_SILENCE_S) as response:
                content: bytes = response.read()
                return content
        except (OSError, HTTPException) as error:
            cause = f"{error} {error.read().decode(errors='replace')}" if isinstance(error, HTTPError) else repr(error)
            if isinstance(error, HTTPError) and error.code < HTTPStatus.INTERNAL_SERVER_ERROR:
                break
    raise UnavailableError(f"cannot fetch {name} of upload {upload} from the gateway: {cause}")
