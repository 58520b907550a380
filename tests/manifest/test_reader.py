import json

import pytest
import yaml

from rollfleet.errors import ManifestError
from rollfleet.manifest import read_manifest, read_manifests

CLEAN = """\
apiVersion: rollfleet.dev/v1alpha1
kind: RolloutCluster
metadata:
  name: qwen
spec:
  model: /models/модель
  replicas: 4
  engineArgs:
    max_model_len: 8192
"""
DOCUMENT = yaml.safe_load(CLEAN)


@pytest.fixture
def read(tmp_path):
    def read(content, reader=read_manifest):
        path = tmp_path / "fleet.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path)

    return read


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "comments": f"# mine\n---\n{CLEAN.replace('4', '4  # engines')}...\n",
    "other documents": f"---\n---\napiVersion: v1\nkind: Namespace\n---\n{CLEAN}---\n",
    "json": json.dumps(DOCUMENT),
    "json with tabs": json.dumps(DOCUMENT, indent="\t"),
    "list": json.dumps({"kind": "List", "items": [DOCUMENT]}),
    "kubectl get": CLEAN.replace("  name:", "  creationTimestamp: 2030-01-01T00:00:00Z\n  name:")
    + "status:\n  version: 3\n",
    "dashes": CLEAN.replace("max_model_len", "max-model-len"),
    "exponent": CLEAN.replace("8192", "8.192e3"),
    "empty keys": CLEAN + "  lora:\n  auxiliary:\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_the_same(read, form):
    assert read(SAVED[form]).spec == read(CLEAN).spec


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no document with `kind: RolloutCluster` .found: nothing"),
        (CLEAN.replace("RolloutCluster", "RayCluster"), "found: RayCluster"),
        ("just text", "expected a Kubernetes object"),
        (CLEAN.replace("  replicas", "\treplicas"), "line 7"),
        (CLEAN + "  replicas: 2\n", "the key replicas is given twice"),
        (CLEAN.replace("replicas", "replica"), "did you mean replicas"),
        (CLEAN + "  maxRank: 2\n", "check its indentation"),
        (CLEAN.replace("8192", "!!python/object:os.x {}"), "not valid YAML"),
        (CLEAN.replace("8192", ".nan"), "engineArgs"),
        (CLEAN.encode("cp1251"), "not valid YAML"),
        (f"{CLEAN}---\n{CLEAN}", "several RolloutClusters"),
        (CLEAN.replace("8192", "&self [*self]"), "too large or too deep"),
        (CLEAN.replace("8192", "[" * 100_000), "too deep|nesting depth"),
        (
            CLEAN + "    a0: &a0 x\n" + "".join(f"    a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "too large",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, words):
    with pytest.raises(ManifestError, match=words):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ManifestError, match=r"absent\.yaml: No such file"):
        read_manifest(tmp_path / "absent.yaml")


def test_every_fleet_in_a_file_is_read(read):
    clusters = read(f"{CLEAN}---\n{CLEAN.replace('qwen', 'llama')}", read_manifests)
    assert [cluster.metadata.name for cluster in clusters] == ["qwen", "llama"]


def test_the_policy_comes_first_and_pools_inherit_its_device(read):
    pools = read(CLEAN + "  device: cpu\n  auxiliary: [{name: judge, model: j}]\n").spec.pools()
    assert [(pool.name, pool.replicas, pool.device, pool.engine_args) for pool in pools] == [
        ("policy", 4, "cpu", {"max_model_len": 8192}),
        ("judge", 1, "cpu", {}),
    ]
