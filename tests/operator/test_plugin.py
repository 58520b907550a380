"""`kubectl rollfleet` against a real API server. tests/e2e covers a fleet that answers."""

import pytest
import typer

from rollfleet import cli
from rollfleet.cli import kubectl as plugin
from tests.operator.kubectl import CommandError, manifest


def test_every_command_is_offered_with_a_name_in_place_of_the_url_and_the_token():
    plain, named = (typer.main.get_command(app).commands for app in (cli.app, plugin.app))
    for name, command in plain.items():
        before, after = ([parameter.name for parameter in found.params] for found in (command, named[name]))
        own = [parameter for parameter in before if parameter not in ("url", "token")]
        assert after == (before if own == before else ["fleet_name", *own, "namespace", "context", "kubeconfig"])


def test_it_finds_the_token_and_says_why_a_fleet_cannot_be_reached(kubectl):
    kubectl.apply(manifest(tokenSecret={"name": "mine", "key": "key"}))
    kubectl("create", "secret", "generic", "mine", "--from-literal=key=open-sesame\n")
    kubeconfig = kubectl.environment["KUBECONFIG"]
    assert kubectl.plugin("token", "fleet", "--context=test", f"--kubeconfig={kubeconfig}", KUBECONFIG="absent") == (
        "open-sesame\n"
    )
    with pytest.raises(CommandError, match=r'(?s)operator has not seen it.*services "fleet" not found') as refusal:
        kubectl.plugin("status", "fleet")
    assert "open-sesame" not in str(refusal.value)
    with pytest.raises(CommandError, match=r"(?s)elsewhere.*Check the name, --namespace and --context"):
        kubectl.plugin("status", "fleet", "--context=elsewhere")
