"""A fleet of CPU engines on the cluster under test, and a trainer's view of it."""

import base64
import copy
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from threading import Event

from transformers import AutoModelForCausalLM

from rollfleet import Client
from rollfleet_operator.objects.merge import merge
from tests.e2e.deployment import HOSTNAME
from tests.operator.kubectl import eventually, manifest
from tests.support.architectures import perturb
from tests.support.reference import worst_error

PROMPT = [5, 6, 7, 8]
PATIENCE = 240
_SMALL = {"requests": {"cpu": "50m", "memory": "256Mi"}}


def on_node(node):
    return {"spec": {"nodeSelector": {HOSTNAME: node}}}


class LiveFleet:
    def __init__(self, installation, name, **spec):
        self.installation, self.kubectl, self.name = installation, installation.kubectl, name
        self.models = [AutoModelForCausalLM.from_pretrained(installation.model).float()]
        pinned = {"resources": _SMALL, "podTemplate": on_node(installation.nodes[0])}
        usual = {
            "model": "/model",
            "device": "cpu",
            "engineArgs": {"max_model_len": 512},
            "resources": _SMALL,
            "env": [{"name": "ROLLFLEET_STANDBY", "value": "0"}],
            "volumes": [{"name": "model", "configMap": {"name": "model"}}],
            "volumeMounts": [{"name": "model", "mountPath": "/model"}],
            "weightStore": {"size": "1Gi"},
            "head": pinned,
            "gateway": pinned,
        }
        self.manifest = manifest(name, **merge(usual, spec))
        self.kubectl.apply(self.manifest)

    @cached_property
    def url(self):
        """Through a NodePort, which outlives the gateway's pods as a port-forward would not."""
        selector = {"rollfleet.dev/fleet": self.name, "rollfleet.dev/role": "gateway"}
        spec = {"type": "NodePort", "selector": selector, "ports": [{"port": 8000}]}
        service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": f"{self.name}-outside"}, "spec": spec}
        port = json.loads(self.kubectl.apply(service, flags=["-ojson"]))["spec"]["ports"][0]["nodePort"]
        return f"http://{self.installation.address}:{port}"

    @property
    def tokens(self):
        stored = self.kubectl.get("secret", f"{self.name}-token")["data"]
        return {key: base64.b64decode(token).decode() for key, token in stored.items()}

    @property
    def token(self):
        return self.tokens["token"]

    @property
    def status(self):
        return self.kubectl.get("rolloutcluster", self.name)["status"]

    def client(self):
        return Client(self.url, token=self.token, timeout=PATIENCE)

    def engines(self):
        with self.client() as client:
            return client.status().engines

    def pods(self, role="engine"):
        found = self.kubectl.items("pods", f"-l=rollfleet.dev/fleet={self.name},rollfleet.dev/role={role}")
        return {pod["metadata"]["name"]: pod for pod in found}

    def identities(self, *roles):
        return {pod["metadata"]["uid"] for role in roles for pod in self.pods(role).values()}

    def change(self, **spec):
        self.kubectl.patch("rolloutcluster", self.name, {"spec": spec})

    def wait_for(self, reason):
        return self.kubectl.wait_for_reason(self.name, reason, PATIENCE)

    def wait_ready(self, *, without=()):
        """`without` are names or ids of pods that must be gone first, since the status may not show their loss yet."""

        def ready():
            pods = {name: pod for role in ("head", "gateway", "engine") for name, pod in self.pods(role).items()}
            conditions = [
                {c["type"]: c["status"] for c in pod["status"].get("conditions", [])} for pod in pods.values()
            ]
            present = pods.keys() | {pod["metadata"]["uid"] for pod in pods.values()}
            fine = all(found.get("Ready") == "True" for found in conditions) and not present & set(without)
            return fine and self.kubectl.condition(self.name).get("reason") == "Serving"

        try:
            eventually(ready, PATIENCE, pause=2)
        except TimeoutError:
            raise AssertionError(f"{self.kubectl.condition(self.name)}\n{self.kubectl('get', 'pods')}") from None

    def engine_on_a_spare_node(self):
        """Moves an engine off the first node if both are there. Gives its pod and its node."""
        first = self.installation.nodes[0]
        placed = {pod["spec"]["nodeName"]: name for name, pod in self.pods().items()}
        if spare := placed.keys() - {first}:
            return placed[min(spare)], min(spare)
        self.kubectl("cordon", first)
        try:
            self.kubectl("delete", "pod", placed[first])
            self.wait_ready(without=[placed[first]])
        finally:
            self.kubectl("uncordon", first)
        return self.engine_on_a_spare_node()

    def publish(self):
        model = perturb(copy.deepcopy(self.models[-1]), seed=len(self.models)).bfloat16()
        with self.client() as client:
            assert client.publish(model) == len(self.models)
        self.models.append(model.float())

    def check_sample(self, client=None, tokens=8, n=4):
        """Every sample is whole, from the latest version, and agrees with the trainer's own forward pass."""
        if client is None:
            with self.client() as client:
                return self.check_sample(client, tokens, n)
        groups = client.generate([PROMPT] * 4, n=n, max_tokens=tokens, ignore_eos=True)
        samples = [sample for group in groups for sample in group.samples]
        assert [sample.versions for sample in samples] == [[len(self.models) - 1] * tokens] * 4 * n
        assert max(worst_error(self.models, PROMPT, sample) for sample in samples) < 0.1
        return None

    @contextmanager
    def under_load(self):
        """Samples without a pause, and fails if any sample is lost or wrong. Gives the times that batches ended."""
        stop, finished = Event(), []

        def sample():
            with self.client() as client:
                while not stop.is_set():
                    self.check_sample(client, tokens=200, n=1)
                    finished.append(time.monotonic())

        with ThreadPoolExecutor(1) as thread:
            sampling = thread.submit(sample)
            try:
                eventually(lambda: finished or sampling.done())
                yield finished
            finally:
                stop.set()
            sampling.result()

    def leftovers(self):
        kinds = "pods,rayclusters,statefulsets,services,secrets,configmaps,pvc,networkpolicies,pdb"
        return self.kubectl("get", kinds, f"-l=rollfleet.dev/fleet={self.name}", "-oname").split()

    def delete(self):
        self.kubectl("delete", "rolloutcluster", self.name, "--ignore-not-found")
        eventually(lambda: all(name.endswith("-weights") for name in self.leftovers()), 100, pause=1)
        self.kubectl("delete", "pvc", f"{self.name}-weights", "--ignore-not-found")


@contextmanager
def fleet_at_version_1(installation, name, **spec):
    fleet = LiveFleet(installation, name, **spec)
    try:
        fleet.wait_ready()
        fleet.publish()
        yield fleet
    finally:
        fleet.delete()
