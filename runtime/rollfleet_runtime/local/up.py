"""Runs a manifest in the foreground: an embedded Ray, and the gateway program, restarted if it dies."""

import fcntl
import logging
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import msgspec

from rollfleet.errors import InvalidRequestError, UnavailableError
from rollfleet.manifest import RolloutClusterSpec
from rollfleet.wire.status import Wanted
from rollfleet_runtime.gateway import REFUSED_EXIT_CODE
from rollfleet_runtime.local.embedded_ray import embedded_ray
from rollfleet_runtime.logs import configure_logging

log = logging.getLogger(__name__)

_STOP_S = 20.0
_QUICK_DEATH_S = 10.0
_MAX_QUICK_DEATHS = 5


def run_fleet(spec: RolloutClusterSpec, port: int, state_dir: Path, standby: bool, say: Callable[[str], None]) -> int:
    """Returns the exit code, after SIGINT, SIGTERM or SIGHUP."""
    configure_logging()
    with ExitStack() as cleanup:
        lock = _claim(state_dir, cleanup)
        listener = cleanup.enter_context(_listen(port))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        given_token = os.environ.get("ROLLFLEET_TOKEN", "").strip()
        token = given_token or secrets.token_urlsafe(24)
        wanted = Wanted(spec=spec.model_dump(mode="json", exclude_unset=True))
        _write_private(state_dir / "wanted.json", msgspec.json.encode(wanted).decode())
        _write_private(state_dir / "token", token)
        _write_private(state_dir / "operator-token", operator_token := secrets.token_urlsafe(24))
        _write_private(state_dir / "url", url)
        say(f"export ROLLFLEET_URL={url}" + ("" if given_token else f" ROLLFLEET_TOKEN=$(cat {_quoted(state_dir)})"))

        stop = _stop_on_signals()
        ray = cleanup.enter_context(embedded_ray())
        if spec.colocate:
            exports = (f"export {name}={shlex.quote(value)}" for name, value in ray.access.items())
            _write_private(state_dir / "ray.env", "\n".join(exports))
            cleanup.callback((state_dir / "ray.env").unlink, missing_ok=True)
        command = [sys.executable, "-m", "rollfleet_runtime.gateway", "--attached", f"--url={url}"]
        command += [f"--wanted={state_dir / 'wanted.json'}", f"--state-dir={state_dir}"]
        command += [f"--ray-address={ray.access['RAY_ADDRESS']}", f"--listen-fd={listener.fileno()}"]
        environment = {**os.environ, **ray.access, "ROLLFLEET_TOKEN": token, "ROLLFLEET_OPERATOR_TOKEN": operator_token}
        environment |= {} if standby else {"ROLLFLEET_STANDBY": "0"}
        # If this process is killed, the gateway keeps Ray and the state folder until it has stopped its engines.
        return _supervise(command, environment, [listener.fileno(), ray.leash, lock.fileno()], stop)


def _claim(state_dir: Path, cleanup: ExitStack) -> IO[str]:
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        lock = cleanup.enter_context((state_dir / "lock").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock
    except BlockingIOError:
        raise InvalidRequestError(f"Another fleet is using {state_dir}. Pass another --state-dir.") from None
    except OSError as error:
        raise InvalidRequestError(f"Cannot use {state_dir}: {error.strerror}. Pass another --state-dir.") from None


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port), backlog=4096)
    except OSError as error:
        problem = f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}."
        raise InvalidRequestError(f"{problem} Pass another --port, or 0 for any free one.") from None


def _supervise(command: list[str], env: dict[str, str], fds: list[int], stop: threading.Event) -> int:
    quick_deaths = 0
    while not stop.is_set():
        started = time.monotonic()
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, pass_fds=fds, start_new_session=True) as gateway:
            while gateway.poll() is None and not stop.is_set():
                time.sleep(0.1)
            with suppress(subprocess.TimeoutExpired):
                gateway.communicate(timeout=_STOP_S)
            gateway.kill()
        if gateway.returncode == REFUSED_EXIT_CODE:
            return 1
        quick_deaths = quick_deaths + 1 if time.monotonic() - started < _QUICK_DEATH_S else 0
        if not stop.is_set():
            if quick_deaths >= _MAX_QUICK_DEATHS:
                raise UnavailableError(f"The gateway ended {quick_deaths} times as it started. Its errors are above.")
            log.warning("The gateway ended with code %d. Starting it again.", gateway.returncode)
    return 0


def _stop_on_signals() -> threading.Event:
    event = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: event.set())
    return event


def _write_private(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.touch(mode=0o600)
    draft.write_text(text + "\n")
    draft.replace(path)


def _quoted(state_dir: Path) -> str:
    return shlex.quote(str(state_dir / "token"))
