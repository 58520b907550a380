"""Where a fleet is and its token, from arguments or the environment. No message shows either as it was given."""

import os
from urllib.parse import unquote, urlsplit

from rollfleet.errors import AuthenticationError, InvalidRequestError

DEFAULT_URL = "http://127.0.0.1:8000"
WHERE_TOKENS_ARE = "`rollfleet up` prints the line that sets it, and on Kubernetes it is in the Secret NAME-token."


def resolve_address(url: str | None, token: str | None) -> tuple[str, str]:
    """The URL without its credentials, and the token."""
    for name, value in (("URL", url), ("token", token)):
        if not isinstance(value, str | None):
            raise InvalidRequestError(f"The fleet's {name} must be a string, not {type(value).__name__}.")
    source = "The fleet's URL" if url else "ROLLFLEET_URL"
    url, password = _split_url((url or os.environ.get("ROLLFLEET_URL") or DEFAULT_URL).strip(), source)
    token = (token or password or os.environ.get("ROLLFLEET_TOKEN", "")).strip()
    if not token:
        raise AuthenticationError(f"No token was given. Pass one, or set ROLLFLEET_TOKEN: {WHERE_TOKENS_ARE}")
    if not token.isprintable():
        raise AuthenticationError("The token must be one line of printable text. Check how it was copied.")
    return url, token


def _split_url(url: str, source: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidRequestError(f"{source} must be http:// or https://, a host and any port, as in {DEFAULT_URL}.")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}", unquote(parts.password or "")
