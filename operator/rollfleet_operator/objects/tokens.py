"""The Secret that holds a fleet's tokens. They differ, since Ray's allows running any code and Prometheus' nothing."""

from base64 import b64encode

from rollfleet_operator.objects.fleet import Fleet, Object

CLIENT_TOKEN = "token"
# KubeRay reads this key. The operator also proves itself to the gateway with it.
RAY_TOKEN = "auth_token"
METRICS_TOKEN = "metrics_token"
TOKENS = (CLIENT_TOKEN, RAY_TOKEN, METRICS_TOKEN)


def token_secret(fleet: Fleet, tokens: dict[str, str]) -> Object:
    data = {key: b64encode(token.encode()).decode() for key, token in tokens.items()}
    return fleet.new_object("v1", "Secret", fleet.secret_name, type="Opaque", data=data)


def client_token(fleet: Fleet) -> tuple[str, str]:
    """The Secret and the key that hold the token which clients send."""
    given = fleet.spec.token_secret
    return (given.name, given.key) if given else (fleet.secret_name, CLIENT_TOKEN)
