"""What a new user meets at the command line: the help, and the first mistakes."""

import socket
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from rollfleet import cli, transport
from rollfleet.cli import kubectl
from tests.support.fleets import ROLLFLEET
from tests.support.simulated_gateway import TOKEN, SimulatedGateway

MANIFEST = Path(__file__).parents[2] / "examples/rollout.yaml"


def run(*arguments, **environment):
    unset = {"ROLLFLEET_URL": None, "ROLLFLEET_TOKEN": None}
    return CliRunner().invoke(cli.app, list(map(str, arguments)), env=unset | environment)


def error_of(*arguments, **environment):
    result = run(*arguments, **environment)
    assert (result.exit_code, result.stdout, result.stderr[:7]) == (1, "", "error: "), result.exception
    return result.stderr


@pytest.mark.parametrize("app", [cli.app, kubectl.app])
def test_every_command_and_parameter_has_help(app):
    group = typer.main.get_command(app)
    commands = [group, *group.commands.values()]
    assert [command.name for command in commands if not command.help] == []
    assert [(command.name, each.name) for command in commands for each in command.params if not each.help] == []


def test_the_version():
    assert run("--version").stdout == f"rollfleet {version('rollfleet')}\n"


@pytest.mark.parametrize("command", [["status"], ["drain", "policy-0"], ["rollback", 0], ["export", 0, "new"]])
def test_trouble_in_reaching_a_fleet_says_what_to_do(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transport, "FIRST_CONTACT_S", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "set ROLLFLEET_TOKEN: `rollfleet up` prints" in error_of(*command, ROLLFLEET_URL=nowhere)
        assert "Start it, or give its URL" in error_of(*command, ROLLFLEET_URL=nowhere, ROLLFLEET_TOKEN=TOKEN)
    monkeypatch.setattr(transport, "FIRST_CONTACT_S", 10)
    assert "ROLLFLEET_URL must be http://" in error_of(*command, ROLLFLEET_URL="localhost:1", ROLLFLEET_TOKEN=TOKEN)
    with SimulatedGateway() as gateway:
        assert "refused the token" in error_of(*command, "--url", gateway.url, "--token", "stale")
        assert "Check the fleet's URL" in error_of(*command, "--url", f"{gateway.url}/v1", "--token", TOKEN)


def test_up_names_the_option_that_gets_round_a_busy_port_or_a_bad_folder(tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        # `up` takes over its process's logging, so it never runs in the tests' own.
        command = [*ROLLFLEET, "up", MANIFEST, f"--port={busy.getsockname()[1]}", "--state-dir"]
        for folder, advice in (
            (".", "Address already in use. Pass another --port"),
            ("file/state", "another --state-dir"),
        ):
            ended = subprocess.run([*command, tmp_path / folder], capture_output=True, text=True, timeout=60)
            assert (ended.returncode, ended.stdout, ended.stderr[:7]) == (1, "", "error: ")
            assert advice in ended.stderr
