"""What the head, engine and gateway pods have in common."""

from functools import reduce

from rollfleet.manifest.pods import PodTemplate, Resources, as_written
from rollfleet_operator import labels
from rollfleet_operator.objects.fleet import Fleet, Object
from rollfleet_operator.objects.merge import merge
from rollfleet_operator.objects.tokens import RAY_TOKEN, client_token

HOME = "/home/rollfleet"
_MODEL_CACHE = "/var/cache/rollfleet"
_USER = 1000
# Kubernetes' default of 300 would leave a lost node's engines unreplaced for five minutes.
_LOST_NODE_SECONDS = 5

# Weights and samples never pass through Ray's object store, which would take 30% of the memory.
OBJECT_STORE_BYTES = 128 << 20
# A CUDA image would otherwise see every GPU of its node.
NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


def pod_template(
    fleet: Fleet,
    role: str,
    image: str,
    layers: list[Object],
    requests: dict[str, str],
    resources: Resources | None,
    overrides: PodTemplate | None,
    own_labels: dict[str, str] | None = None,
) -> Object:
    """Our base, the role's layers, then the user's settings. The labels that the operator relies on come last."""
    ours = fleet.selector(role) | {labels.EPOCH: fleet.epoch} | (own_labels or {})
    template: Object = reduce(
        merge,
        [*layers, layer(role, resources=as_written(resources)), as_written(overrides), {"metadata": {"labels": ours}}],
        _base(fleet, role, image),
    )
    _request_by_default(template["spec"]["containers"][0], requests)
    return template


def _request_by_default(container: Object, requests: dict[str, str]) -> None:
    """A default must not exceed a limit that the user set; Kubernetes then takes the limit as the request."""
    resources = container["resources"]
    defaults = {name: size for name, size in requests.items() if name not in resources.get("limits", {})}
    container["resources"] = resources | {"requests": defaults | resources.get("requests", {})}


def layer(role: str, pod: Object | None = None, **container: object) -> Object:
    return {"spec": (pod or {}) | {"containers": [{"name": role, **container}]}}


def mount(role: str, name: str, path: str, source: Object, **options: object) -> Object:
    volume = {"name": f"rollfleet-{name}"}
    return layer(role, {"volumes": [volume | source]}, volumeMounts=[volume | {"mountPath": path} | options])


def shared_memory(role: str, size: str) -> Object:
    return mount(role, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": size}})


def from_field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def from_secret(name: str, secret: str, key: str, **options: bool) -> Object:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key, **options}}}


def model_access(fleet: Fleet, role: str) -> list[Object]:
    """The engines and the gateway both read the model, and both know the fleet's token."""
    spec = fleet.spec
    env = [from_secret("ROLLFLEET_TOKEN", *client_token(fleet))]
    layers = []
    if hub := spec.hub_token_secret:
        env.append(from_secret("HF_TOKEN", hub.name, hub.key))
    if claim := fleet.models_claim:
        env.append({"name": "HF_HOME", "value": _MODEL_CACHE})
        layers.append(mount(role, "models", _MODEL_CACHE, {"persistentVolumeClaim": {"claimName": claim}}))
    given = layer(
        role,
        {"volumes": [as_written(volume) for volume in spec.volumes]},
        env=[*env, *map(as_written, spec.env)],
        volumeMounts=[as_written(volume_mount) for volume_mount in spec.volume_mounts],
    )
    return [*layers, given]


def _base(fleet: Fleet, role: str, image: str) -> Object:
    pod = {
        "automountServiceAccountToken": False,
        # A Service named vllm would set VLLM_PORT.
        "enableServiceLinks": False,
        # A container restarted in place backs off and keeps the cause; KubeRay would replace a pod at once.
        "restartPolicy": "Always",
        # As process 1, KubeRay's init container ignores SIGTERM and holds the GPUs for the whole grace period; and
        # nothing would reap the processes of a killed engine.
        "shareProcessNamespace": True,
        "imagePullSecrets": [as_written(secret) for secret in fleet.spec.image_pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "tolerations": [
            {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
            for key in ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
        ],
    }
    settings = {
        "HOME": HOME,
        # torch asks for the user's name, which an image need not have for our id.
        "USER": "rollfleet",
        "RAY_AUTH_MODE": "token",
        # Samples have moved by SIGTERM. Ray would hold the pod's GPUs for 30 s more.
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "2",
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_NO_USAGE_STATS": "1",
    }
    env = [
        *({"name": name, "value": value} for name, value in settings.items()),
        from_field("ROLLFLEET_POD_IP", "status.podIP"),
        from_field("VLLM_HOST_IP", "status.podIP"),
        from_secret("RAY_AUTH_TOKEN", fleet.secret_name, RAY_TOKEN),
    ]
    base = layer(
        role,
        pod,
        image=image,
        env=env,
        terminationMessagePolicy="FallbackToLogsOnError",
        securityContext={"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    )
    template: Object = merge(base, mount(role, "home", HOME, {"emptyDir": {}}))
    return template
