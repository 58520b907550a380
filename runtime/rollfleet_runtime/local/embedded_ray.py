"""A private Ray on loopback that needs a token and contacts no other address.

A process of its own keeps it, and clears it away once all who hold its leash have ended, however they ended.
"""

import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rollfleet.errors import UnavailableError
from rollfleet_runtime.engine.environment import REAL_HOME

# Only small control messages pass through it.
_OBJECT_STORE_BYTES = 128 * 2**20
_STOP_S = 30.0
_ADDRESS_LINE = "address="


@dataclass(frozen=True)
class EmbeddedRay:
    access: dict[str, str]
    """The environment in which a process can join it."""
    leash: int
    """Ray stays while any process has this file descriptor open."""


def ray_access() -> dict[str, str]:
    """With a new token."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }


@contextmanager
def embedded_ray() -> Iterator[EmbeddedRay]:
    access = ray_access()
    # In a session of its own, it outlives a signal to this process's whole group.
    keeper = subprocess.Popen(
        [sys.executable, "-m", __name__],
        # Ray would run engines at nice 15, where any busy program on this machine starves them.
        env={"RAY_worker_niceness": "0", **os.environ, **access},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert keeper.stdin and keeper.stdout
    try:
        address = next((line for line in keeper.stdout if line.startswith(_ADDRESS_LINE)), None)
        if address is None:
            raise UnavailableError("Ray did not start. Its errors are above.")
        yield EmbeddedRay(access | {"RAY_ADDRESS": address.removeprefix(_ADDRESS_LINE).strip()}, keeper.stdin.fileno())
    finally:
        keeper.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            keeper.wait(_STOP_S)


@contextmanager
def private_ray_home() -> Iterator[Path]:
    """Start Ray's processes inside this block, with `ray_access` in the environment from before Ray's import.

    A head asks cloud metadata addresses where it runs, unless its home holds a cluster configuration.
    """
    with tempfile.TemporaryDirectory(prefix="rollfleet-", dir="/tmp", ignore_cleanup_errors=True) as name:
        (Path(name) / "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update({REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase(), "HOME": name})
        yield Path(name)


def _keep_ray() -> None:
    with private_ray_home() as home:
        import ray

        try:
            ray.init(
                "local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
                # Ray's sockets live here, and a socket's path holds little more than 100 bytes.
                _temp_dir=str(home),
            )
            print(f"{_ADDRESS_LINE}{ray.get_runtime_context().gcs_address}", flush=True)
            sys.stdin.read()
        finally:
            ray.shutdown()


if __name__ == "__main__":
    _keep_ray()
