"""Reaches a fleet on Kubernetes through kubectl, which already knows the user's clusters and credentials."""

import json
import re
import shutil
import subprocess
import threading
from base64 import b64decode
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from rollfleet.errors import AuthenticationError, InvalidRequestError, UnavailableError

_REOPEN_PAUSE_S = 0.5
_OPEN_TIMEOUT_S = 60


class ClusterFleet:
    """A RolloutCluster. `flags` are kubectl's own, such as --namespace=team."""

    def __init__(self, name: str, flags: list[str]) -> None:
        if not (kubectl := shutil.which("kubectl")):
            raise InvalidRequestError("kubectl is not on PATH. Install it, or use `rollfleet` with --url and --token.")
        self._kubectl = [kubectl, *flags]
        self._name = name
        self._body = self._get(f"rolloutclusters.rollfleet.dev/{name}")

    @property
    def problem(self) -> str | None:
        """Why the operator does not call it ready."""
        for condition in self._body.get("status", {}).get("conditions", []):
            if condition["type"] == "Ready":
                return None if condition["status"] == "True" else f"{condition['reason']}: {condition['message']}"
        return "The operator has not seen it. Check that one serves its namespace."

    def token(self) -> str:
        holder = self._body["spec"].get("tokenSecret") or {"name": f"{self._name}-token", "key": "token"}
        stored = self._get(f"secrets/{holder['name']}").get("data", {}).get(holder["key"], "")
        if not (token := b64decode(stored).decode(errors="replace").strip()):
            raise AuthenticationError(f"Secret {holder['name']} has no token under the key {holder['key']}. Add one.")
        return token

    @contextmanager
    def forwarded(self) -> Iterator[str]:
        """Gives a URL on loopback."""
        forward = _PortForward(self._kubectl, f"service/{self._name}")
        try:
            if wait([forward.port], _OPEN_TIMEOUT_S).not_done:
                raise UnavailableError(f"kubectl opened no port to {self._name} in {_OPEN_TIMEOUT_S} s.")
            yield f"http://127.0.0.1:{forward.port.result()}"
        finally:
            forward.close()

    def _get(self, subject: str) -> Any:
        # Its errors and login prompts go straight to the terminal.
        done = subprocess.run([*self._kubectl, "get", subject, "--output=json"], stdout=subprocess.PIPE)
        if done.returncode:
            raise UnavailableError(f"kubectl cannot read {subject}. Check the name, --namespace and --context.")
        return json.loads(done.stdout)


class _PortForward:
    """kubectl's ends with the gateway's pod. This opens it again on the same port, so that a client's retries work."""

    def __init__(self, kubectl: list[str], service: str) -> None:
        self.port: Future[int] = Future()
        self._command = [*kubectl, "port-forward", service, "--address=127.0.0.1", "--pod-running-timeout=2s"]
        self._closed = threading.Event()
        self._starting = threading.Lock()
        self._process = self._start("")
        threading.Thread(target=self._keep_open, daemon=True).start()

    def close(self) -> None:
        with self._starting:
            self._closed.set()
        self._process.kill()
        self._process.wait()

    def _start(self, port: str) -> subprocess.Popen[str]:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([*self._command, f"{port}:http"], text=True, errors="replace", **streams)

    def _keep_open(self) -> None:
        while True:
            last_line = self._follow()
            if not self.port.done():
                self.port.set_exception(UnavailableError(f"kubectl cannot reach the fleet's gateway: {last_line}"))
                return
            self._closed.wait(_REOPEN_PAUSE_S)
            with self._starting:
                if self._closed.is_set():
                    return
                self._process = self._start(str(self.port.result()))

    def _follow(self) -> str:
        line = ""
        with self._process as process:
            for line in process.stdout or []:
                if not self.port.done() and (opened := re.match(r"Forwarding from 127\.0\.0\.1:(\d+)", line)):
                    self.port.set_result(int(opened[1]))
        return line.strip()
