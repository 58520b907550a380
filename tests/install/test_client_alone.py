"""The wheel, installed as the manual says into an environment that has nothing else."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.manual.pages import ROOT, examples
from tests.support.simulated_gateway import TOKEN, SimulatedGateway

UV = Path(sys.executable).with_name("uv")
MANIFEST = ROOT / "examples/rollout.yaml"
INSTALLS = [example.text for example in examples("docs/install.md") if "uv pip install" in example.text]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [UV, "build", "--wheel", "--no-build-isolation", "--python", sys.executable, "--out-dir", folder, ROOT]
    subprocess.run(build, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["3.14", "3.15"])
def run(request, wheel, tmp_path_factory):
    """Runs a program of the new environment, in an empty folder, with a fleet at hand."""
    folder = tmp_path_factory.mktemp("elsewhere")
    subprocess.run([UV, "venv", "--python", request.param], cwd=folder, check=True)
    environment = os.environ | {
        "PATH": os.pathsep.join(map(str, (folder / ".venv/bin", UV.parent, os.environ["PATH"]))),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPATH": "",
        "VIRTUAL_ENV": str(folder / ".venv"),
    }
    # The locked NumPy is the newest that vLLM allows, and has no build for 3.15.
    constraints = folder / "constraints.txt"
    constraints.write_text(re.sub(r"(?m)^numpy==.*", "", (ROOT / "requirements/dev.txt").read_text()))
    source = {"SOURCE": wheel.as_uri(), "UV_CONSTRAINT": str(constraints)}
    subprocess.run(["bash", "-c", INSTALLS[0]], cwd=folder, env=environment | source, check=True)
    with SimulatedGateway() as gateway:
        environment |= {"ROLLFLEET_URL": gateway.url, "ROLLFLEET_TOKEN": TOKEN}
        yield lambda *command: subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_wheel_holds_the_three_packages_whole_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = ((top, path) for top in ("client", "operator", "runtime") for path in (ROOT / top).rglob("*.*"))
    assert packed == {str(path.relative_to(ROOT / top)) for top, path in files if path.suffix != ".pyc"}


def test_the_client_samples_without_torch_ray_or_vllm(run):
    code = """if True:
        from importlib.util import find_spec
        from rollfleet import *
        import rollfleet.cli.kubectl, rollfleet.weights.api
        print([name for name in ("torch", "ray", "vllm", "kubernetes") if find_spec(name)])
        groups = Client().generate([[1]], max_tokens=3)
        print(len(groups.samples[0].token_ids))
        groups.to_tensors()
    """
    result = run("python", "-c", code)
    assert result.stdout == "[]\n3\n", result.stderr
    assert result.stderr.endswith("to_tensors needs PyTorch. Install it: pip install torch\n")


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [(["validate", MANIFEST], "is valid"), (["render", MANIFEST], "kind: RayCluster"), (["status"], "policy-0")],
)
def test_a_command_works(run, arguments, printed):
    result = run("rollfleet", *arguments)
    assert result.returncode == 0, result.stderr
    assert printed in result.stdout


def test_a_command_that_needs_more_says_what_to_install(run):
    assert run("rollfleet", "publish", ".").stderr == "error: publish needs PyTorch. Install it: pip install torch\n"
    advice = run("rollfleet", "up", MANIFEST).stderr
    assert [command in advice for command in INSTALLS[1:]] == [True, True], advice
