"""The CRD on a real API server, beside `rollfleet validate`."""

import json

import pytest

from rollfleet.errors import ManifestError
from rollfleet.manifest import parse_cluster, read_manifests
from rollfleet_operator.definition.files import generated_files
from rollfleet_operator.definition.schema import cluster_schema
from tests.operator.kubectl import ROOT, CommandError, manifest
from tests.operator.samples import EVERYTHING

JUDGE = {"name": "judge", "model": "org/judge"}


def container(**fields):
    return {"spec": {"containers": [fields]}}


MISTAKES = [
    (manifest(model=None), "spec.model: Required value"),
    (manifest(model=""), "must be a hub id or a folder"),
    (manifest(model="org/model\n"), "must be a hub id or a folder"),
    (manifest(model="m" * 1025), "Too long: may not be more than 1024 bytes"),
    (manifest(replica=2), 'unknown field "spec.replica"'),
    (manifest(tensor_parallel_size=2), 'unknown field "spec.tensor_parallel_size"'),
    (manifest(replicas=-1), "must be from 0 to 4096"),
    (manifest(replicas="2"), "must be of type integer"),
    (manifest(tensorParallelSize=0), "must be from 1 to 64"),
    (manifest(hostsPerEngine=0), "must be from 1 to 64"),
    (manifest(hostsPerEngine=2, tensorParallelSize=16), "pipelineParallelSize must be a multiple of hostsPerEngine"),
    (manifest(device="tpu"), 'Unsupported value: "tpu": supported values: "gpu", "cpu"'),
    (manifest(engineArgs={"tensor-parallel-size": 2}), "not allowed in engineArgs: set tensorParallelSize"),
    (manifest(engineArgs={"hf_token": "x"}), "put the token in a Secret and set hubTokenSecret"),
    (manifest(engineArgs={"revision": 1234567}), "must be of type string"),
    (manifest(lora={"maxRank": 0}), "must be from 1 to 512"),
    (manifest(auxiliary=[JUDGE, JUDGE]), "each pool needs a name of its own"),
    (manifest(auxiliary=[JUDGE | {"name": "policy"}]), "the name policy belongs to the pool that is trained"),
    (manifest(auxiliary=[JUDGE | {"name": "nccl"}]), "the name nccl belongs to the NCCL receiver"),
    (manifest(auxiliary=[JUDGE | {"name": "a;b"}]), "must be at most 20 lower-case letters"),
    (manifest(auxiliary=[JUDGE | {"hostsPerEngine": 2}]), "must be a multiple of hostsPerEngine"),
    (manifest(auxiliary=[JUDGE | {"name": f"p{n}"} for n in range(17)]), "Too many: 17: must have at most 16 items"),
    (manifest(weightStore={"size": "200GB"}), "must be a size with a unit"),
    (manifest(weightStore={"url": "bucket/run"}), "must be a URL such as s3://bucket/run"),
    (manifest(weightStore={"url": "s3://key:secret@bucket"}), "must not hold a password"),
    (manifest(weightStore={"url": "s3://b", "existingClaim": "c"}), "url replaces the volume"),
    (
        manifest(modelCache={"existingClaim": "c", "storageClassName": "s"}),
        "existingClaim or storageClassName, not both",
    ),
    (manifest(sharedPaths=["runs"]), "must be an absolute path"),
    (manifest(gpuResourceName="gpu"), "must be a resource name such as amd.com/gpu"),
    (manifest(env=[{"name": "A", "value": 1}]), "must be of type string"),
    (manifest(resources={"memory": "1Gi"}), 'unknown field "spec.resources.memory"'),
    (manifest(podTemplate={"nodeSelector": {}}), 'unknown field "spec.podTemplate.nodeSelector"'),
    (
        manifest(podTemplate=container(name="engine", command=["x"])),
        "engine container's command and args cannot be set",
    ),
    (manifest(head={"podTemplate": container(name="ray-head")}), "a container must be named head"),
    (manifest("n" * 41), "must be at most 40 lower-case letters"),
    (manifest("qwen2.5"), "must be at most 40 lower-case letters"),
]


@pytest.mark.parametrize(("document", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_apply_and_validate_refuse_a_mistake_in_the_same_words(plane, document, words):
    with pytest.raises(CommandError) as applied:
        plane.kubectl.apply(document, flags=["--dry-run=server"])
    with pytest.raises(ManifestError) as validated:
        parse_cluster(document)
    assert words in str(applied.value)
    assert words in str(validated.value)


def test_the_api_server_keeps_every_field_and_agrees_on_defaults(plane):
    for document in (EVERYTHING, manifest(), manifest(lora={}, modelCache={}, podTemplate={})):
        stored = json.loads(plane.kubectl.apply(document, flags=["--dry-run=server", "-ojson"]))
        assert parse_cluster(stored).spec == parse_cluster(document).spec


def test_kubectl_and_the_reader_give_yaml_the_same_meaning(plane, tmp_path):
    path = tmp_path / "fleet.yaml"
    arguments = "{a: 4e9, b: 1e-3, c: 2027-01-03, d: 8_192, e: yes, f: 010, g: 2.0}"
    header = "apiVersion: rollfleet.dev/v1alpha1\nkind: RolloutCluster\nmetadata: {name: a}\n"
    path.write_text(f"{header}spec:\n  model: m\n  replicas: 2.0\n  lora:\n  engineArgs: {arguments}\n")
    stored = json.loads(plane.kubectl("apply", "-f", path, "--dry-run=server", "-ojson"))
    assert read_manifests(path)[0].spec == parse_cluster(stored).spec


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name)
def test_examples_are_accepted(plane, example):
    assert read_manifests(example)
    assert "created" in plane.kubectl("apply", "-f", example, "--dry-run=server")


@pytest.mark.parametrize(
    "change",
    [
        {"model": "org/other"},
        {"engineArgs": {"dtype": "float16"}},
        {"engineArgs": {"revision": None}},
        {"lora": None},
        {"lora": {"maxRank": 8}},
        {"weightStore": {"url": "s3://elsewhere"}},
        {"weightStore": {"existingClaim": "other"}},
    ],
    ids=str,
)
def test_a_change_that_would_invalidate_weights_is_refused_once_there_are_any(kubectl, change):
    kubectl.apply(manifest(lora={"maxRank": 16}, engineArgs={"revision": "v1"}))
    kubectl.patch("rolloutcluster", "fleet", {"spec": change}, "--dry-run=server")
    kubectl.patch("rolloutcluster", "fleet", {"status": {"version": 0}}, "--subresource=status")
    with pytest.raises(CommandError, match="once the fleet has served"):
        kubectl.patch("rolloutcluster", "fleet", {"spec": change})
    harmless = {"replicas": 9, "lora": {"maxRank": 32}, "engineArgs": {"seed": 1}, "weightStore": {"size": "1Ti"}}
    kubectl.patch("rolloutcluster", "fleet", {"spec": harmless})


def test_get_scale_and_explain(kubectl):
    kubectl.apply(manifest())
    kubectl("scale", "rolloutcluster/fleet", "--replicas=3")
    status = {"version": 7, "readyReplicas": 2, "url": "http://fleet:8000"}
    kubectl.patch("rolloutcluster", "fleet", {"status": status}, "--subresource=status")
    assert kubectl("get", "rfc", "--no-headers").split()[:6] == ["fleet", "org/model", "3", "2", "7", status["url"]]
    assert "stay on one host" in kubectl("explain", "rolloutcluster.spec.tensorParallelSize")


def test_every_field_is_documented():
    def undocumented(schema, path):
        for name, field in schema.get("properties", {}).items():
            yield from [] if field.get("description") else [f"{path}.{name}"]
            yield from undocumented(field.get("items", field), f"{path}.{name}")

    fields = cluster_schema()["properties"]
    assert [*undocumented(fields["spec"], "spec"), *undocumented(fields["status"], "status")] == []


@pytest.mark.parametrize("name", generated_files())
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text(encoding="utf-8") == generated_files()[name], "run `make generate`"
