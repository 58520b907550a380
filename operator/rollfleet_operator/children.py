"""Makes a fleet's objects match what its builders give, and writes only where they differ."""

import asyncio
from collections.abc import Iterator, Set
from contextlib import contextmanager

from rollfleet_operator.api import Api, ApiError, version_of
from rollfleet_operator.decisions.causes import KUBERAY_MISSING, Cause
from rollfleet_operator.decisions.changes import belongs_to, contains, same_stamp, stamped, with_admission
from rollfleet_operator.objects import Fleet, Object, build_objects

# Invalid, forbidden, of an unknown kind or unparsable. An apply with an unknown field is answered with 500.
_REFUSALS = {400, 403, 404, 422}
_UNPARSABLE = "failed to create typed patch object"


class RefusedError(Exception):
    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.message)
        self.cause = cause


@contextmanager
def refusals_named(wanted: Object) -> Iterator[None]:
    """Around a write: what trying again would not cure becomes a cause for the status."""
    try:
        yield
    except ApiError as error:
        if error.status == 404 and wanted["kind"] == "RayCluster":
            raise RefusedError(KUBERAY_MISSING) from error
        if error.status in _REFUSALS or _UNPARSABLE in str(error):
            subject = f"{wanted['kind']} {wanted['metadata']['name']}"
            raise RefusedError(Cause("ObjectRefused", f"The API server refused {subject}: {error}")) from error
        raise


def require_ours(fleet: Fleet, live: Object) -> None:
    if not belongs_to(fleet, live):
        subject = f"{live['kind']} {live['metadata']['name']}"
        message = f"{subject} belongs to something else, or is still being deleted. Remove it, or rename this fleet."
        raise RefusedError(Cause("NameTaken", message))


class Children:
    def __init__(self, api: Api, fleet: Fleet, checked: Set[str]) -> None:
        """`checked` are versions found right before: the API server may respell a value, such as 1000m as 1."""
        self._api = api
        self._fleet = fleet
        self._checked = checked
        self.live: dict[str, Object] = {}
        self.verified: set[str] = set()

    async def sync(self) -> None:
        """Nothing is written if a name is taken, so that no pod ever mounts a stranger's volume."""
        objects = build_objects(self._fleet)
        found = await asyncio.gather(*(self._api.get(body["kind"], body["metadata"]["name"]) for body in objects))
        for existing in filter(None, found):
            require_ours(self._fleet, existing)
        refusals = []
        for wanted, live in zip(objects, found, strict=True):
            try:
                self.live[wanted["kind"]] = await self._sync(wanted, live)
            except RefusedError as refusal:
                # A refused change, such as a volume that cannot grow, must not stop the fleet from scaling.
                if live is None:
                    raise
                refusals.append(refusal)
        if refusals:
            raise refusals[0]
        await self._prune(objects)

    async def _sync(self, wanted: Object, live: Object | None) -> Object:
        wanted = stamped(wanted)
        if wanted["kind"] == "RayCluster" and self._fleet.queued:
            wanted = with_admission(wanted, live)
            if live:
                wanted["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"]
        if not (live and same_stamp(live, wanted) and (version_of(live) in self._checked or contains(live, wanted))):
            with refusals_named(wanted):
                live = await self._api.apply(wanted)
        self.verified.add(version_of(live))
        return live

    async def _prune(self, objects: list[Object]) -> None:
        """Volumes are never pruned."""
        kept = {(body["kind"], body["metadata"]["name"]) for body in objects}
        candidates = await self._api.select("PodDisruptionBudget", self._fleet.selector())
        candidates += await self._api.select("NetworkPolicy", self._fleet.selector())
        if ("RayCluster", self._fleet.name) not in kept:
            candidates += filter(None, [await self._api.get("RayCluster", self._fleet.name)])
        for body in candidates:
            owned = "ownerReferences" in body["metadata"] and belongs_to(self._fleet, body)
            if owned and (body["kind"], body["metadata"]["name"]) not in kept:
                await self._api.delete(body["kind"], body)
