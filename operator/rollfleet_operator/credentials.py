"""A fleet's tokens: made once, and read on each pass."""

import hmac
import re
import secrets
from base64 import b64decode
from dataclasses import dataclass

from rollfleet_operator.api import Api
from rollfleet_operator.children import RefusedError, refusals_named, require_ours
from rollfleet_operator.decisions.causes import Cause
from rollfleet_operator.objects import Fleet, Object
from rollfleet_operator.objects.tokens import RAY_TOKEN, TOKENS, client_token, token_secret


@dataclass(frozen=True, repr=False)
class Tokens:
    client: str
    ray: str

    @property
    def fingerprint(self) -> str:
        """Keyed by Ray's random token, so that a weak token of the user's cannot be guessed from it."""
        return hmac.new(self.ray.encode(), self.client.encode(), "sha256").hexdigest()


async def ensure_tokens(api: Api, fleet: Fleet) -> Tokens:
    own = await api.get("Secret", fleet.secret_name)
    if own is None:
        made = token_secret(fleet, {key: secrets.token_hex(32) for key in TOKENS})
        with refusals_named(made):
            own = await api.create(made)
    require_ours(fleet, own)
    name, key = client_token(fleet)
    holder = own if name == fleet.secret_name else await api.get("Secret", name)
    return Tokens(_read(holder, name, key), _read(own, fleet.secret_name, RAY_TOKEN))


def _read(secret: Object | None, name: str, key: str) -> str:
    token = b64decode((secret or {}).get("data", {}).get(key, "")).strip()
    if not re.fullmatch(rb"[!-~]+", token):
        message = f"Secret {name} must exist and hold a token of printable ASCII under the key {key}."
        raise RefusedError(Cause("TokenMissing", message))
    return token.decode()
