"""The chart, installed in the cluster under test, and a namespace that holds a tiny model."""

import os
import secrets
import shlex
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.operator.kubectl import CHART, Kubectl
from tests.support.models import tiny_checkpoint

HOSTNAME = "kubernetes.io/hostname"
CAN_LOSE_NODES = {"E2E_STOP_NODE", "E2E_START_NODE"} <= os.environ.keys()


@dataclass(frozen=True)
class Installation:
    kubectl: Kubectl
    system: Kubectl
    model: Path
    # The operator, heads and gateways are on the first, which no test disturbs.
    nodes: list

    @property
    def address(self):
        addresses = self.kubectl.get("node", self.nodes[0])["status"]["addresses"]
        return next(found["address"] for found in addresses if found["type"] == "InternalIP")

    @property
    def own_address(self):
        """This machine's, on the nodes' network."""
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((self.address, 1))
            return route.getsockname()[0]

    @property
    def monitored(self):
        return self.serves("monitoring.coreos.com/v1")

    def serves(self, api_version):
        return api_version in self.kubectl("api-versions").split()

    @property
    def runtime_image(self):
        (operator,) = self.system.get("deployment", "rollfleet-operator")["spec"]["template"]["spec"]["containers"]
        return dict(argument.split("=", 1) for argument in operator["args"])["--cpu-image"]

    def helm_upgrade(self, *flags):
        values = shlex.split(os.environ.get("E2E_HELM_FLAGS", ""))
        pinned = f'--set-json=nodeSelector={{"{HOSTNAME}": "{self.nodes[0]}"}}'
        served = f"--set=watchNamespaces={{{self.kubectl.namespace}}}"
        monitors = f"--set=prometheus.podMonitor.enabled={self.monitored},prometheus.rules.enabled={self.monitored}"
        self.system.helm(
            "upgrade", "--install", "rollfleet", CHART, "--wait", pinned, served, monitors, *values, *flags
        )

    @contextmanager
    def operator_down(self):
        self.system("scale", "deployment/rollfleet-operator", "--replicas=0")
        self.system("wait", "--for=delete", "pods", "--all", "--timeout=60s")
        try:
            yield
        finally:
            self.system("scale", "deployment/rollfleet-operator", "--replicas=1")

    @contextmanager
    def node_lost(self, node):
        subprocess.run([*shlex.split(os.environ["E2E_STOP_NODE"]), node], check=True)
        try:
            yield
        finally:
            subprocess.run([*shlex.split(os.environ["E2E_START_NODE"]), node], check=True)
            self.kubectl("wait", "--for=condition=Ready", f"node/{node}", "--timeout=120s")


@contextmanager
def installed(folder):
    # Never the default kubeconfig: these tests drain nodes.
    admin = Kubectl({"KUBECONFIG": os.environ["KUBECONFIG"]})
    nodes = sorted(node["metadata"]["name"] for node in admin.items("nodes") if not node["spec"].get("taints"))
    with ExitStack() as cleanup:
        kubectl = admin.new_namespace(f"rollfleet-e2e-{secrets.token_hex(2)}")
        system = admin.new_namespace("rollfleet-e2e-system")
        cleanup.callback(admin, "delete", "namespace", kubectl.namespace, system.namespace, "--timeout=180s")
        installation = Installation(kubectl, system, tiny_checkpoint(folder), nodes)
        installation.helm_upgrade()
        cleanup.callback(system.helm, "uninstall", "rollfleet")
        kubectl("create", "configmap", "model", f"--from-file={folder}")
        yield installation
