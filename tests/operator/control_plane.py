"""A real etcd and API server on loopback, and the operator run against them with only the chart's permissions."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.operator.kubectl import CHART, CommandError, Kubectl, eventually
from tests.operator.programs import programs

SYSTEM = "rollfleet-system"
ACCOUNT = "rollfleet-operator"

# Where KubeRay's own CRD is not given, this lets the API server store RayClusters, unchecked. Nothing acts on them.
_SCHEMALESS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "rayclusters.ray.io"},
    "spec": {
        "group": "ray.io",
        "names": {"kind": "RayCluster", "plural": "rayclusters"},
        "scope": "Namespaced",
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {
            "level": "Metadata",
            "userGroups": ["system:serviceaccounts"],
            "verbs": ["create", "update", "patch", "delete"],
        },
    ],
}


@dataclass
class ControlPlane:
    folder: Path
    url: str

    def __post_init__(self):
        self.admin_token = secrets.token_hex(16)
        self.kubectl = Kubectl(self._environment("admin", self.admin_token))

    def install_ray_cluster_crd(self):
        if path := os.environ.get("KUBERAY_CRD"):
            self.kubectl("apply", "--server-side", "-f", path)
        else:
            self.kubectl.apply(_SCHEMALESS)
        eventually(lambda: _answers(self.kubectl, "/apis/ray.io/v1"))

    def install_chart(self, *flags):
        self.kubectl.new_namespace(SYSTEM).helm("upgrade", "--install", "rollfleet", CHART, *flags)
        eventually(lambda: _answers(self.kubectl, "/apis/rollfleet.dev/v1alpha1"))

    @contextmanager
    def operator(self, *flags):
        token = Kubectl(self.kubectl.environment, SYSTEM)("create", "token", ACCOUNT).strip()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("KUBERNETES_")}
        port = _free_port()
        command = [sys.executable, "-m", "rollfleet_operator", f"--lease={ACCOUNT}", f"--lease-namespace={SYSTEM}"]
        command += [f"--port={port}", *flags]
        with _running(
            command, self.folder / "operator.log", environment | self._environment("operator", token)
        ) as process:
            process.url = f"http://127.0.0.1:{port}"
            yield process

    def operator_writes(self, namespace=None):
        """Every write that the operator has asked for, but for those to its Lease."""
        entries = map(json.loads, (self.folder / "audit.log").read_text().splitlines())
        return [entry for entry in entries if namespace in (None, entry["objectRef"].get("namespace"))]

    def _environment(self, user, token):
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path = self.folder / f"{user}-{secrets.token_hex(4)}.conf"
        path.write_text(json.dumps(config))
        search = f"{programs()}{os.pathsep}{os.environ['PATH']}"
        return {"KUBECONFIG": str(path), "HOME": str(self.folder), "PATH": search, "NO_PROXY": "127.0.0.1"}


@contextmanager
def control_plane(folder):
    etcd, peer, port = f"http://127.0.0.1:{_free_port()}", f"http://127.0.0.1:{_free_port()}", _free_port()
    plane = ControlPlane(folder, f"https://127.0.0.1:{port}")
    key = ec.generate_private_key(ec.SECP256R1())
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / "accounts.key").write_bytes(key.private_bytes(*encoding))
    (folder / "tokens.csv").write_text(f"{plane.admin_token},admin,admin,system:masters\n")
    (folder / "audit.json").write_text(json.dumps(_AUDIT_POLICY))
    servers = {
        "etcd": {
            "data-dir": "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": peer,
        },
        "kube-apiserver": {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": ".",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
            # These two wait for controllers that do not run here.
            "disable-admission-plugins": "ServiceAccount,StorageObjectInUseProtection",
            "service-cluster-ip-range": "10.96.0.0/16",
            "service-account-issuer": plane.url,
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "audit-policy-file": "audit.json",
            "audit-log-path": "audit.log",
        },
    }
    with ExitStack() as stack:
        for name, flags in servers.items():
            command = [programs() / name, *(f"--{flag}={value}" for flag, value in flags.items())]
            stack.callback(stack.enter_context(_running(command, folder / f"{name}.log")).kill)
        eventually(lambda: _answers(plane.kubectl, "/readyz"), 120)
        yield plane


def _answers(kubectl, path):
    with suppress(CommandError):
        return kubectl("get", f"--raw={path}")
    return False


@contextmanager
def _running(command, log, environment=None):
    with log.open("a") as output:
        process = subprocess.Popen(command, cwd=log.parent, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
