"""What can be checked of the pages without a fleet. tests/live and tests/compat run their examples."""

import json
import re
import subprocess
from importlib.util import find_spec
from urllib.parse import urlsplit

import jsonschema
import pytest
import typer
import yaml
from kubernetes import client as kubernetes

from rollfleet import cli
from rollfleet.cli import kubectl
from rollfleet.manifest import RolloutCluster, parse_cluster
from tests.manual.pages import PAGES, ROOT, anchors, examples, spans
from tests.manual.running import NOT_RUN, excuse

EXAMPLES = list(examples(*PAGES))
TARGETS = {
    name for names in re.findall(r"^([\w -]+):(?!=)", (ROOT / "Makefile").read_text(), re.M) for name in names.split()
}
FOLDERS = tuple(f"{name}/" for name in ("benchmarks", "charts", "crds", "docs", "examples", "images", "tests"))


def in_language(language):
    return pytest.mark.parametrize("example", [each for each in EXAMPLES if each.language == language], ids=str)


def test_every_block_is_in_a_language_that_is_checked():
    known = {"python", "sh", "yaml", "text"}
    assert [str(example) for example in EXAMPLES if example.language not in known] == []


def test_every_excuse_is_still_needed():
    assert set(NOT_RUN) - set(map(excuse, EXAMPLES)) == set()


@in_language("python")
def test_python_parses(example):
    assert example.compiled().co_names


@in_language("sh")
def test_a_command_is_well_formed_and_names_what_exists(example):
    subprocess.run(["bash", "-n", "-c", example.text], check=True)
    words = example.words
    assert_names_exist(words)
    for app, program in ((cli.app, ["rollfleet"]), (kubectl.app, ["kubectl", "rollfleet"])):
        if excuse(example) and words[: len(program)] == program:
            name, *arguments = words[len(program) :]
            typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_text_name_what_exists(page):
    for span in spans(page, "code_inline"):
        if span.content.startswith(("make ", "python -m ", "pytest ")):
            assert_names_exist(span.content.split())


def assert_names_exist(words):
    if words[0] == "make":
        assert words[1] in TARGETS
    if words[:2] == ["python", "-m"]:
        assert find_spec(words[2]), words[2]
    for word in words:
        if word.startswith(FOLDERS):
            assert (ROOT / word).exists(), word


@in_language("yaml")
def test_yaml_is_a_valid_manifest_or_a_part_of_one(example):
    shown = yaml.safe_load(example.text)
    if example.text.startswith("# values.yaml"):
        jsonschema.validate(shown, json.loads((ROOT / "charts/rollfleet/values.schema.json").read_text()))
    elif shown.keys() == {"env"}:
        for variable in shown["env"]:
            assert variable.keys() <= set(kubernetes.V1EnvVar.attribute_map.values())
    else:
        top = shown if shown.keys() & {"metadata", "spec"} else {"spec": shown}
        whole = {"apiVersion": "rollfleet.dev/v1alpha1", "kind": "RolloutCluster", "metadata": {"name": "a"}}
        assert isinstance(parse_cluster(whole | top | {"spec": {"model": "a/b"} | top["spec"]}), RolloutCluster)


@pytest.mark.parametrize("page", PAGES)
def test_links_between_pages_resolve(page):
    targets = [span.attrs["href"] for span in spans(page, "link_open")]
    targets += [span.attrs["src"] for span in spans(page, "image")]
    broken = []
    for link in map(urlsplit, targets):
        target = (ROOT / page).parent.joinpath(link.path).resolve() if link.path else ROOT / page
        if not link.scheme and not (target.exists() and (not link.fragment or link.fragment in anchors(target))):
            broken.append(link.geturl())
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {urlsplit(span.attrs["href"]).path for span in spans("README.md", "link_open")}
    assert set(PAGES) - linked == {"README.md"}
