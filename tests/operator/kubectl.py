"""kubectl and helm, as a user runs them."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/rollfleet"


class CommandError(Exception):
    pass


@dataclass(frozen=True)
class Kubectl:
    environment: dict
    namespace: str = "default"

    def __call__(self, *arguments, stdin=None, program="kubectl"):
        return _output([program, "--namespace", self.namespace, *arguments], os.environ | self.environment, stdin)

    def plugin(self, command, *arguments, **variables):
        environment = self.plugin_environment | variables
        return _output(["kubectl", "rollfleet", command, "-n", self.namespace, *arguments], environment)

    @property
    def plugin_environment(self):
        """In it, kubectl finds `kubectl-rollfleet`."""
        environment = os.environ | self.environment
        return environment | {"PATH": f"{environment['PATH']}{os.pathsep}{Path(sys.executable).parent}"}

    def helm(self, *arguments):
        return self(*arguments, program="helm")

    def apply(self, *bodies, flags=()):
        return self("apply", *flags, "-f-", stdin="\n".join(map(json.dumps, bodies)))

    def get(self, kind, name):
        return json.loads(self("get", kind, name, "-ojson", "--ignore-not-found") or "null")

    def items(self, kind, *flags):
        return json.loads(self("get", kind, "-ojson", *flags))["items"]

    def patch(self, kind, name, patch, *flags):
        return self("patch", kind, name, "--type=merge", "-p", json.dumps(patch), *flags)

    def new_namespace(self, name):
        """Every test namespace holds pods to the `restricted` Pod Security level."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        return replace(self, namespace=name)

    def condition(self, name, kind="Ready"):
        """Empty until the operator has seen the latest spec."""
        cluster = self.get("rolloutcluster", name)
        conditions = cluster.get("status", {}).get("conditions", [])
        current = [found for found in conditions if found["observedGeneration"] == cluster["metadata"]["generation"]]
        return next((found for found in current if found["type"] == kind), {})

    def wait_for_reason(self, name, reason, seconds=30):
        try:
            return eventually(lambda: (found := self.condition(name)).get("reason") == reason and found, seconds)
        except TimeoutError:
            raise AssertionError(f"{name} did not become {reason}: {self.condition(name)}") from None


def _output(command, environment, stdin=None):
    done = subprocess.run(list(map(str, command)), input=stdin, env=environment, text=True, capture_output=True)
    if done.returncode:
        raise CommandError(done.stderr)
    return done.stdout


def manifest(name="fleet", labels=None, **spec):
    return {
        "apiVersion": "rollfleet.dev/v1alpha1",
        "kind": "RolloutCluster",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"model": "org/model"} | spec,
    }


def eventually(check, seconds=60, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"not so after {seconds} s")
        time.sleep(pause)
    return result
