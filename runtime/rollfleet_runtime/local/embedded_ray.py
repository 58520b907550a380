"""A private Ray on loopback that needs a token and contacts no other address."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollfleet_runtime.engine.environment import REAL_HOME

# Only small control messages pass through it.
_OBJECT_STORE_BYTES = 128 * 2**20


@contextmanager
def private_ray_home() -> Iterator[Path]:
    """Set the environment for Ray, which must not be imported yet. Start its processes inside this block.

    A head asks cloud metadata addresses where it runs, unless its home holds a cluster configuration.
    """
    with tempfile.TemporaryDirectory(prefix="rollfleet-", dir="/tmp", ignore_cleanup_errors=True) as name:
        (Path(name) / "ray_bootstrap_config.yaml").write_text("{}\n")
        home = str(Path.home())
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(
            HOME=name,
            PYTHONUSERBASE=site.getuserbase(),
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_COLOR_PREFIX="0",
            RAY_DEDUP_LOGS="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
        )
        os.environ[REAL_HOME] = home
        try:
            yield Path(name)
        finally:
            os.environ["HOME"] = home


@contextmanager
def embedded_ray() -> Iterator[str]:
    """Gives its address. Its processes end with this one, however that ends."""
    with private_ray_home() as home:
        import ray

        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
            # Ray's sockets live here, and a socket's path holds little more than 100 bytes.
            _temp_dir=str(home),
        )
        os.environ["HOME"] = os.environ[REAL_HOME]
        try:
            yield ray.get_runtime_context().gcs_address
        finally:
            ray.shutdown()
