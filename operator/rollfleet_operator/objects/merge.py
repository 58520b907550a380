"""Lays a user's pod template over ours, as `kubectl patch` would."""

from typing import Any

# Items of these lists are merged by a key. Other lists are replaced.
_KEYS = {
    "containers": ("name",),
    "initContainers": ("name",),
    "env": ("name",),
    "envFrom": ("secretRef", "configMapRef"),
    "volumes": ("name",),
    "volumeMounts": ("mountPath",),
    "ports": ("containerPort",),
    "imagePullSecrets": ("name",),
    "tolerations": ("key", "effect", "value"),
    "readinessGates": ("conditionType",),
}
# Half of one and half of another would not be valid: a variable has one source, and so has a volume.
_MERGED_ITEMS = {"containers", "initContainers"}
_REPLACED = {"livenessProbe", "readinessProbe", "startupProbe", "preStop"}


def merge(base: Any, overlay: Any, name: str = "") -> Any:
    if isinstance(base, dict) and isinstance(overlay, dict) and name not in _REPLACED:
        return base | {key: merge(base.get(key), value, key) for key, value in overlay.items()}
    if name in _KEYS and isinstance(overlay, list) and all(isinstance(item, dict) for item in overlay):
        items: dict[str, Any] = {}
        for item in [*(base or []), *overlay]:
            key = repr([item.get(field) for field in _KEYS[name]])
            items[key] = merge(items.get(key), item) if name in _MERGED_ITEMS else item
        return list(items.values())
    return overlay
