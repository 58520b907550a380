"""One pass over one RolloutCluster: read what is there, make it what is wanted, and report.

A pass reads everything afresh and keeps nothing that it needs, so it is right after a restart or a missed event.
"""

from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import aiohttp

from rollfleet.errors import ManifestError, RollfleetError
from rollfleet.manifest import parse_cluster
from rollfleet.manifest.cluster import KIND
from rollfleet.wire.status import FleetStatus, Wanted
from rollfleet_operator import labels
from rollfleet_operator.api import Api
from rollfleet_operator.children import Children, RefusedError
from rollfleet_operator.credentials import Tokens, ensure_tokens
from rollfleet_operator.decisions import retirement
from rollfleet_operator.decisions.causes import Cause, find_cause
from rollfleet_operator.decisions.events import cause_in_events, laggards
from rollfleet_operator.decisions.pods import Pod, Replica, replicas_of
from rollfleet_operator.decisions.status import invalid_status, observed_status, paused_status, timestamp
from rollfleet_operator.gateway_link import GatewayLink, gist
from rollfleet_operator.objects import Defaults, Fleet
from rollfleet_operator.objects.configuration import wanted_fleet
from rollfleet_operator.objects.gateway import start_settings
from rollfleet_operator.reporter import Reporter


@dataclass(frozen=True)
class Outcome:
    # Whether the passing of time alone could change the result.
    in_progress: bool = False
    verified: Set[str] = frozenset()
    # Asks the gateway, and says whether its answer has changed.
    gateway_changed: Callable[[], Awaitable[bool]] | None = None


async def reconcile(
    api: Api, session: aiohttp.ClientSession, defaults: Defaults, name: str, last: Outcome
) -> Outcome | None:
    """None once the RolloutCluster is gone. Kubernetes deletes what it owned."""
    body = await api.get(KIND, name)
    if body is None or "deletionTimestamp" in body["metadata"]:
        return None
    now = datetime.now(UTC)
    reporter = Reporter(api, body, now)
    try:
        fleet = Fleet(parse_cluster(body), defaults)
    except ManifestError as error:
        await reporter.status(invalid_status(reporter.previous, body["metadata"]["generation"], str(error), now))
        return Outcome()
    if fleet.cluster.metadata.annotations.get(labels.PAUSED) == "true":
        await reporter.status(paused_status(fleet, now))
        return Outcome()
    try:
        tokens = await ensure_tokens(api, fleet)
    except RefusedError as refusal:
        cause = refusal.cause
        await reporter.status(observed_status(fleet, [], None, stalled=cause, waiting=cause, now=now))
        return Outcome(in_progress=True)
    reporter.tokens = [tokens.client, tokens.ray]
    fleet = replace(fleet, token_fingerprint=tokens.fingerprint)
    return await _Pass(api, reporter, fleet, tokens, now).run(session, last)


class _Pass:
    def __init__(self, api: Api, reporter: Reporter, fleet: Fleet, tokens: Tokens, now: datetime) -> None:
        self._api = api
        self._reporter = reporter
        self._fleet = fleet
        self._tokens = tokens
        self._now = now
        self._pods: list[Pod] = []
        self._report: FleetStatus | None = None
        self._waiting = Cause("Starting", f"The pod of StatefulSet {fleet.name}-gateway is not ready.")

    async def run(self, session: aiohttp.ClientSession, last: Outcome) -> Outcome:
        self._pods = [Pod(body) for body in await self._api.select("Pod", self._fleet.selector())]
        await self._remove_stranded_pods()
        link = self._link(session)
        await self._tell(link)
        if await self._mark_leaving_pods():
            await self._tell(link)

        replicas = self._replicas()
        running = any(pod.role == labels.GATEWAY and pod.running for pod in self._pods)
        drained = retirement.drained_replicas(replicas, self._now, may_hold_samples=running)
        sized = replace(self._fleet, sizes=retirement.group_sizes(self._fleet, replicas, drained))
        children = Children(self._api, sized, last.verified)
        try:
            await children.sync()
        except RefusedError as refusal:
            cause: Cause | None = refusal.cause
        else:
            await self._delete_unwanted_pods(drained, children)
            cause = await self._find_cause(children)
        await self._set_readiness_gates(replicas)

        status = observed_status(
            self._fleet, replicas, self._report, stalled=cause, waiting=self._waiting, now=self._now
        )
        await self._reporter.status(status)
        ready = status.conditions[0].status == "True"
        return Outcome(
            in_progress=bool(cause) or not (ready or self._fleet.spec.suspend) or any(p.deadline for p in self._pods),
            verified=children.verified,
            gateway_changed=_watch(link, self._wanted(), self._report) if link else None,
        )

    def _replicas(self) -> list[Replica]:
        return replicas_of(self._pods, self._report)

    def _link(self, session: aiohttp.ClientSession) -> GatewayLink | None:
        """A gateway that is about to be restarted would refuse the new spec."""
        settings = start_settings(self._fleet)
        for pod in self._pods:
            current = pod.role == labels.GATEWAY and pod.annotation(labels.STARTED_WITH) == settings
            if current and pod.holds("Ready") and not pod.deadline:
                return GatewayLink(session, pod, self._tokens)
        return None

    def _wanted(self) -> Wanted:
        return wanted_fleet(self._fleet, sorted(pod.name for pod in self._pods if pod.leaving_since))

    async def _tell(self, link: GatewayLink | None) -> None:
        try:
            self._report = await link.want(self._wanted()) if link else None
        except RollfleetError as error:
            self._report, self._waiting = None, Cause("GatewayUnavailable", str(error))

    async def _remove_stranded_pods(self) -> None:
        for pod in retirement.stranded(self._pods, self._now):
            await self._api.delete("Pod", pod.body, force=True)
            self._reporter.count_removed(1, retirement.NODE_LOST)
            message = f"Removed pod {pod.name} from {pod.body['spec'].get('nodeName')}: {retirement.NODE_LOST.message}."
            await self._reporter.event("NodeLost", message, warning=True)

    async def _mark_leaving_pods(self) -> bool:
        mark = {"metadata": {"annotations": {labels.LEAVING: timestamp(self._now)}}}
        retirements = retirement.choose_retirements(self._fleet, self._replicas(), reported=bool(self._report))
        for chosen in retirements:
            for pod in chosen.replica.pods:
                if marked := await self._api.patch("Pod", pod.name, mark):
                    self._pods[self._pods.index(pod)] = Pod(marked)
            self._reporter.count_removed(len(chosen.replica.pods), chosen.why)
            await self._reporter.event("Draining", f"Draining {', '.join(chosen.replica.names)}: {chosen.why.message}.")
        return bool(retirements)

    async def _delete_unwanted_pods(self, drained: list[Replica], children: Children) -> None:
        strays = [
            pod for replica in retirement.strays(self._fleet, drained) for pod in replica.pods if not pod.deadline
        ]
        outdated = retirement.of_another_epoch(self._fleet, self._pods)
        gateways = retirement.outdated_gateways(children.live["StatefulSet"], self._pods)
        for pod in strays + outdated + gateways + retirement.outdated_receivers(self._fleet, self._pods):
            await self._api.delete("Pod", pod.body)
        if outdated:
            self._reporter.count_removed(len(outdated), retirement.FLEET_RESTARTED)
            await self._reporter.event("Restarting", f"Restarting the fleet: {retirement.FLEET_RESTARTED.message}.")

    async def _set_readiness_gates(self, replicas: list[Replica]) -> None:
        for replica in replicas if self._report else []:
            gate = {"type": labels.SERVING, "status": str(replica.serving), "lastTransitionTime": timestamp(self._now)}
            for pod in replica.pods:
                if pod.holds(labels.SERVING) != replica.serving:
                    await self._api.patch("Pod", pod.name, {"status": {"conditions": [gate]}}, "status")

    async def _find_cause(self, children: Children) -> Cause | None:
        if self._fleet.spec.suspend:
            return None
        ray_cluster = children.live["RayCluster"]
        if ray_cluster["spec"].get("suspend"):
            self._waiting = Cause("Queued", "Kueue has not admitted the RayCluster.")
            return None
        behind = laggards(ray_cluster, children.live["StatefulSet"], self._pods, self._now)
        told = [cause_in_events(subject, await self._api.events(subject)) for subject in behind]
        return find_cause(self._fleet, ray_cluster, self._pods, self._report, self._now, filter(None, told))


def _watch(link: GatewayLink, wanted: Wanted, report: FleetStatus | None) -> Callable[[], Awaitable[bool]]:
    known = report and gist(report)

    async def changed() -> bool:
        try:
            return gist(await link.want(wanted)) != known
        except RollfleetError:
            return known is not None

    return changed
