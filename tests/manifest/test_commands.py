from pathlib import Path

import yaml
from typer.testing import CliRunner

from rollfleet.cli import app

EXAMPLE = Path(__file__).parents[2] / "examples/rollout.yaml"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_validate_accepts_the_example():
    result = run("validate", EXAMPLE)
    assert (result.exit_code, result.stdout) == (0, "RolloutCluster qwen is valid.\n")


def test_a_mistake_ends_both_commands_with_its_message(tmp_path):
    path = tmp_path / "fleet.yaml"
    path.write_text(EXAMPLE.read_text().replace("replicas: 4", "replicas: -4"))
    for command in ("validate", "render"):
        result = run(command, path)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "spec.replicas: must be from 0 to 4096" in result.stderr


def test_render_prints_the_objects_and_no_token():
    objects = {body["kind"]: body for body in yaml.safe_load_all(run("render", EXAMPLE).stdout)}
    assert objects.keys() > {"RayCluster", "StatefulSet", "Service", "PersistentVolumeClaim"}
    assert objects["RayCluster"]["spec"]["workerGroupSpecs"][0]["replicas"] == 4
    assert objects["Secret"]["data"] == {}
