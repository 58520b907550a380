"""Lets one replica of the operator work at a time.

The Kubernetes client's own election cannot create its Lease in release 37, and waits five minutes for a renewal that
another replica has long overtaken. As in client-go, a Lease expires by the observer's clock, never by its timestamps.
"""

import asyncio
import logging
import socket
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import aiohttp

from rollfleet_operator import metrics
from rollfleet_operator.api import Api, ApiError

logger = logging.getLogger(__name__)

_LEASE_SECONDS, _RENEW_SECONDS, _RETRY_SECONDS = 15, 10, 2


class _Lease:
    def __init__(self, api: Api, name: str) -> None:
        self._api = api
        self._name = name
        self._identity = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._version = ""
        self._changed_at = 0.0

    async def hold(self) -> None:
        """Returns once the Lease has been taken or renewed."""
        while True:
            try:
                if await self._write(self._identity):
                    return
            except (ApiError, aiohttp.ClientError, TimeoutError) as error:
                logger.warning("Lease %s was not written: %r", self._name, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def release(self) -> None:
        with suppress(ApiError, aiohttp.ClientError, TimeoutError):
            await self._write(None)

    async def _write(self, holder: str | None) -> bool:
        renewed = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": renewed}
        lease = await self._api.get("Lease", self._name)
        if lease is None:
            return bool(await self._api.create({"kind": "Lease", "metadata": {"name": self._name}, "spec": spec}))
        if (version := lease["metadata"]["resourceVersion"]) != self._version:
            self._version, self._changed_at = version, time.monotonic()
        free = lease["spec"].get("holderIdentity") in (None, self._identity)
        if not free and time.monotonic() - self._changed_at < _LEASE_SECONDS:
            return False
        return bool(
            await self._api.patch("Lease", self._name, {"metadata": {"resourceVersion": version}, "spec": spec})
        )


async def while_leading(api: Api, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Waits for the Lease, then works until done. Losing the Lease ends the process, and Kubernetes restarts it."""
    lease = _Lease(api, name)
    await lease.hold()
    metrics.LEADER.set(1)
    working = asyncio.create_task(work())
    while not (await asyncio.wait([working], timeout=_RETRY_SECONDS))[0]:
        try:
            async with asyncio.timeout(_RENEW_SECONDS):
                await lease.hold()
        except TimeoutError:
            raise SystemExit(f"Lost the Lease {name}.") from None
    # The next replica then takes over at once.
    await lease.release()
    working.result()
