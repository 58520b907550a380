"""Sample from a fleet of vLLM engines, and publish weights to it."""

from importlib import import_module
from typing import TYPE_CHECKING

from rollfleet.errors import (
    AuthenticationError,
    InvalidRequestError,
    ManifestError,
    RollfleetError,
    SampleError,
    StoreError,
    UnavailableError,
    WeightsError,
)

if TYPE_CHECKING:
    from rollfleet.batches import Batch
    from rollfleet.client import AsyncClient, Client
    from rollfleet.prompts import Prompt
    from rollfleet.results import Group, Groups, Sample
    from rollfleet.sessions import Trajectory
    from rollfleet.streams import AsyncStream, Stream
    from rollfleet.wire.sessions import Session
    from rollfleet.wire.status import FleetStatus

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "Batch",
    "Client",
    "FleetStatus",
    "Group",
    "Groups",
    "InvalidRequestError",
    "ManifestError",
    "Prompt",
    "RollfleetError",
    "Sample",
    "SampleError",
    "Session",
    "StoreError",
    "Stream",
    "Trajectory",
    "UnavailableError",
    "WeightsError",
]

# Loaded on first use, so that commands and helper processes start without aiohttp and NumPy.
_HOMES = {
    "batches": ("Batch",),
    "client": ("AsyncClient", "Client"),
    "prompts": ("Prompt",),
    "results": ("Group", "Groups", "Sample"),
    "sessions": ("Trajectory",),
    "streams": ("AsyncStream", "Stream"),
    "wire.sessions": ("Session",),
    "wire.status": ("FleetStatus",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"rollfleet.{module}"), name)
        raise AttributeError(f"module 'rollfleet' has no attribute {name!r}")
