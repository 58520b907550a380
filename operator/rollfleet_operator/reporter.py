"""Tells the user what is happening: status, Events, metrics and the log. No token gets into any of them."""

import logging
import re
from datetime import datetime

from rollfleet.manifest.status import RolloutClusterStatus
from rollfleet_operator import metrics
from rollfleet_operator.api import MANAGER, Api, ApiError
from rollfleet_operator.decisions.causes import Cause
from rollfleet_operator.decisions.status import timestamp
from rollfleet_operator.logs import about_fleet
from rollfleet_operator.objects import Object

logger = logging.getLogger(__name__)

# Hub tokens and passwords in URLs, which the operator never reads but an error may quote.
_OTHER_SECRETS = [r"\bhf_[A-Za-z0-9]{20,}", r"(?<=://)[^/\s@]*:[^/\s@]*(?=@)"]
_MESSAGE_LENGTH = 1000


class Reporter:
    def __init__(self, api: Api, cluster: Object, now: datetime) -> None:
        self._api = api
        self._cluster = cluster
        self._now = now
        self._key = cluster["metadata"]["namespace"], cluster["metadata"]["name"]
        self.tokens: list[str] = []
        self.previous = RolloutClusterStatus.model_validate(cluster.get("status", {}))

    async def status(self, status: RolloutClusterStatus) -> None:
        conditions = [found.model_copy(update={"message": self._fit(found.message)}) for found in status.conditions]
        status = status.model_copy(update={"conditions": conditions})
        metrics.show_conditions(self._key, conditions)
        if status == self.previous:
            return
        await self._api.replace_status(self._cluster | {"status": status.model_dump(exclude_none=True)})
        ready, _, stalled = status.conditions
        if ("Ready", ready.reason) not in {(found.type, found.reason) for found in self.previous.conditions}:
            await self.event(ready.reason, ready.message, warning=stalled.status == "True")
        if (status.version or 0) < (had := self.previous.version or 0):
            message = f"The fleet was at version {had}, but its weight store now ends at version {status.version}."
            await self.event("VersionsLost", message, warning=True)

    def count_removed(self, pods: int, cause: Cause) -> None:
        metrics.PODS_REMOVED.labels(*self._key, cause.reason).inc(pods)

    async def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        message, metadata = self._fit(message), self._cluster["metadata"]
        subject = {key: self._cluster[key] for key in ("apiVersion", "kind")}
        subject |= {key: metadata[key] for key in ("name", "namespace", "uid")}
        level = logging.WARNING if warning else logging.INFO
        logger.log(level, "%s", message, extra=about_fleet(self._key) | {"reason": reason})
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{metadata['name']}-"},
            "involvedObject": subject,
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": MANAGER},
            "count": 1,
            "firstTimestamp": timestamp(self._now),
            "lastTimestamp": timestamp(self._now),
        }
        try:
            await self._api.create(event)
        except ApiError as error:
            logger.warning("The Event was not recorded: %s", error, extra=about_fleet(self._key))

    def _fit(self, message: str) -> str:
        return re.sub("|".join([*map(re.escape, self.tokens), *_OTHER_SECRETS]), "***", message)[:_MESSAGE_LENGTH]
