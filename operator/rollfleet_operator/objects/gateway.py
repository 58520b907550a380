"""The gateway. It is a StatefulSet because the store has one writer: a Deployment would start the next pod while an
evicted one is still running."""

from rollfleet.manifest.engine_args import WEIGHT_ARGUMENTS
from rollfleet_operator import labels
from rollfleet_operator.labels import GATEWAY
from rollfleet_operator.objects.configuration import WANTED
from rollfleet_operator.objects.fleet import GATEWAY_PORT, Fleet, Object, digest
from rollfleet_operator.objects.pods import (
    NO_GPUS,
    OBJECT_STORE_BYTES,
    from_secret,
    layer,
    model_access,
    mount,
    pod_template,
    shared_memory,
)
from rollfleet_operator.objects.tokens import METRICS_TOKEN, RAY_TOKEN

_CONFIG = "/etc/rollfleet"
_STATE = "/var/lib/rollfleet"
# A Ray driver needs a raylet beside it. The head's name is $0, and the gateway's flags are "$@".
_JOIN_AND_SERVE = f"""\
trap exit TERM
until timeout 2 bash -c ': >"/dev/tcp/$0/6379"' "$0" 2>/dev/null; do sleep 1; done
ray start --address="$0:6379" --node-ip-address="$ROLLFLEET_POD_IP" --num-cpus=0 --num-gpus=0 \\
  --object-store-memory={OBJECT_STORE_BYTES} >/dev/null &&
exec python -m rollfleet_runtime.gateway "$@"
"""
# Not /readyz: engines fetch their weights through the Service before the fleet can sample.
_HEALTH = {"httpGet": {"path": "/healthz", "port": GATEWAY_PORT}, "timeoutSeconds": 5}
_PROBES = {
    # The port opens once the head is up and the model has been fetched.
    "startupProbe": _HEALTH | {"periodSeconds": 1, "failureThreshold": 7200},
    "readinessProbe": _HEALTH | {"periodSeconds": 5, "failureThreshold": 6},
    "livenessProbe": _HEALTH | {"periodSeconds": 10, "failureThreshold": 6},
}


def gateway_set(fleet: Fleet) -> Object:
    spec = {
        "replicas": 0 if fleet.spec.suspend else 1,
        "serviceName": fleet.name,
        # The operator replaces the pod. A rolling update would wait for a broken one to become ready first.
        "updateStrategy": {"type": "OnDelete"},
        "selector": {"matchLabels": fleet.selector(GATEWAY)},
        "template": _template(fleet),
    }
    return fleet.new_object("apps/v1", "StatefulSet", f"{fleet.name}-gateway", spec=spec)


def start_settings(fleet: Fleet) -> str:
    spec = fleet.spec
    fixed = spec.model_dump(
        include={"model", "lora", "rollout", "weight_store", "shared_paths", "sleep_mode"}, exclude_defaults=True
    )
    arguments = [spec.engine_args.get(name) for name in (*WEIGHT_ARGUMENTS, "load_format")]
    return digest(fixed, arguments, bool(spec.nccl), fleet.epoch)


def _template(fleet: Fleet) -> Object:
    settings, secret, claim = fleet.spec.gateway, fleet.spec.weight_store.secret_name, fleet.weights_claim
    head = f"{fleet.name}-head-svc.{fleet.namespace}.svc"
    container = layer(
        GATEWAY,
        {"terminationGracePeriodSeconds": 10},
        command=["bash", "-c", _JOIN_AND_SERVE, head],
        args=[
            f"--wanted={_CONFIG}/{WANTED}",
            f"--state-dir={_STATE}",
            f"--ray-address={head}:6379",
            "--host=0.0.0.0",
            f"--port={GATEWAY_PORT}",
            f"--url={fleet.url}",
        ],
        ports=[{"name": "http", "containerPort": GATEWAY_PORT, "protocol": "TCP"}],
        env=[
            NO_GPUS,
            from_secret("ROLLFLEET_OPERATOR_TOKEN", fleet.secret_name, RAY_TOKEN),
            from_secret("ROLLFLEET_METRICS_TOKEN", fleet.secret_name, METRICS_TOKEN, optional=True),
        ],
        envFrom=[{"secretRef": {"name": secret}}] if secret else [],
        **_PROBES,
    )
    layers = [
        container,
        {"metadata": {"annotations": {labels.STARTED_WITH: start_settings(fleet)}}},
        shared_memory(GATEWAY, "1Gi"),
        mount(GATEWAY, "config", _CONFIG, {"configMap": {"name": fleet.config_name}}),
        mount(GATEWAY, "state", _STATE, {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}),
        *model_access(fleet, GATEWAY),
    ]
    image, requests = fleet.image(fleet.pools[0]), {"cpu": "1", "memory": "4Gi"}
    return pod_template(fleet, GATEWAY, image, layers, requests, settings.resources, settings.pod_template)
