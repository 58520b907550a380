"""The few calls that the operator makes to the API server, on plain dictionaries."""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from kubernetes.aio.client import ApiClient

from rollfleet.manifest.cluster import GROUP, KIND, PLURAL, VERSION
from rollfleet_operator.objects import Object

MANAGER = "rollfleet"
_TIMEOUT = 20


@dataclass(frozen=True)
class Resource:
    group: str
    version: str
    plural: str

    def path(self, namespace: str, *rest: str) -> str:
        root = f"/apis/{self.group}" if self.group else "/api"
        return "/".join([root, self.version, "namespaces", namespace, self.plural, *rest])


RESOURCES = {
    KIND: Resource(GROUP, VERSION, PLURAL),
    "ConfigMap": Resource("", "v1", "configmaps"),
    "Event": Resource("", "v1", "events"),
    "Lease": Resource("coordination.k8s.io", "v1", "leases"),
    "NetworkPolicy": Resource("networking.k8s.io", "v1", "networkpolicies"),
    "PersistentVolumeClaim": Resource("", "v1", "persistentvolumeclaims"),
    "Pod": Resource("", "v1", "pods"),
    "PodDisruptionBudget": Resource("policy", "v1", "poddisruptionbudgets"),
    "PodMonitor": Resource("monitoring.coreos.com", "v1", "podmonitors"),
    "RayCluster": Resource("ray.io", "v1", "rayclusters"),
    "Secret": Resource("", "v1", "secrets"),
    "Service": Resource("", "v1", "services"),
    "StatefulSet": Resource("apps", "v1", "statefulsets"),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """One namespace of the API server. Each version of each object that passes through is added to `seen`."""

    def __init__(self, client: ApiClient, namespace: str, seen: set[str] | None = None) -> None:
        self._client = client
        self._namespace = namespace
        self._seen = seen

    async def get(self, kind: str, name: str) -> Object | None:
        return await self._unless_gone("GET", self._path(kind, name))

    async def select(self, kind: str, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        found = await self._call("GET", self._path(kind), labelSelector=selector)
        return [item | {"kind": kind} for item in found["items"]]

    async def events(self, subject: Object) -> list[Object]:
        selector = f"involvedObject.uid={subject['metadata']['uid']}"
        return list((await self._call("GET", self._path("Event"), fieldSelector=selector))["items"])

    async def create(self, body: Object) -> Object:
        return await self._call("POST", self._path(body["kind"]), body, fieldManager=MANAGER)

    async def apply(self, body: Object, *subresource: str) -> Object:
        path = self._path(body["kind"], body["metadata"]["name"], *subresource)
        return await self._call("PATCH", path, body, "apply-patch+yaml", fieldManager=MANAGER, force="true")

    async def patch(self, kind: str, name: str, patch: Object, *subresource: str) -> Object | None:
        path = self._path(kind, name, *subresource)
        return await self._unless_gone("PATCH", path, patch, "strategic-merge-patch+json", fieldManager=MANAGER)

    async def replace_status(self, body: Object) -> Object:
        path = self._path(body["kind"], body["metadata"]["name"], "status")
        return await self._call("PUT", path, body, fieldManager=MANAGER)

    async def delete(self, kind: str, body: Object, *, force: bool = False) -> None:
        options: Object = {"preconditions": {"uid": body["metadata"]["uid"]}, "propagationPolicy": "Background"}
        if force:
            options["gracePeriodSeconds"] = 0
        await self._unless_gone("DELETE", self._path(kind, body["metadata"]["name"]), options)

    def _path(self, kind: str, *rest: str) -> str:
        return RESOURCES[kind].path(self._namespace, *rest)

    async def _unless_gone(self, *arguments: Any, **query: str) -> Object | None:
        try:
            return await self._call(*arguments, **query)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def _call(self, method: str, path: str, body: Any = None, form: str = "json", /, **query: str) -> Object:
        headers = {"Content-Type": f"application/{form}", "Accept": "application/json"}
        _, url, headers, _, _ = await self._client.param_serialize(
            method, path, header_params=headers, auth_settings=["BearerToken"]
        )
        reply = await self._client.call_api(method, f"{url}?{urlencode(query)}", headers, body, None, _TIMEOUT)
        content = await reply.read()
        if reply.status >= 400:
            is_status = reply.headers.get("Content-Type") == "application/json"
            raise ApiError(reply.status, json.loads(content)["message"] if is_status else reply.reason)
        found: Object = json.loads(content)
        # What a deletion returns is not seen: its event must wake the reconciler.
        if self._seen is not None and method != "DELETE":
            self._seen.update(version_of(item) for item in found.get("items", [found]))
        return found


def version_of(body: Any) -> str:
    return f"{body['metadata']['uid']}/{body['metadata']['resourceVersion']}"
