import os
import pty
import signal
import subprocess

import pytest
from typer.testing import CliRunner

from rollfleet.cli import app, status
from tests.support.fleets import ROLLFLEET
from tests.support.simulated_gateway import TOKEN, SimulatedGateway


@pytest.fixture
def gateway():
    with SimulatedGateway(replicas=2) as running:
        yield running


def run(gateway, *arguments):
    return CliRunner().invoke(app, [*arguments, "--url", gateway.url, "--token", TOKEN])


def test_a_terminal_gets_a_table_that_is_redrawn_until_ctrl_c(gateway):
    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(screen, 4096)
        return shown

    screen, terminal = pty.openpty()
    # A shell's background jobs, and all that they start, ignore SIGINT.
    command = ["env", "--default-signal=INT", *ROLLFLEET, "status", "--watch", "--url", gateway.url, "--token", TOKEN]
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"}) as watch:
        os.close(terminal)
        assert b"Version 0, ready" in read_until(b"policy-1")
        gateway.publish()
        assert b"\x1b[2K" in read_until(b"Version 1, ready")
        watch.send_signal(signal.SIGINT)
    os.close(screen)
    assert watch.returncode == 0


def test_a_watch_rides_out_a_gateway_that_is_away(gateway, monkeypatch):
    def come_back():
        gateway.start()
        gateway.publish()

    def interrupt():
        raise KeyboardInterrupt

    events = iter([gateway.stop, come_back, interrupt])
    monkeypatch.setattr(status, "sleep", lambda _: next(events)())
    monkeypatch.setattr(status, "_TIMEOUT_S", 0.5)
    watched = run(gateway, "status", "--watch")
    headlines = [line.split(".")[0] for line in watched.stdout.splitlines() if line.startswith(("Version", "Waiting"))]
    assert (watched.exit_code, headlines) == (0, ["Version 0, ready", "Waiting for the gateway", "Version 1, ready"])


def test_a_profile_of_an_unknown_engine_lists_the_known(gateway):
    refused = run(gateway, "profile", "policy-7")
    assert (refused.exit_code, "The engines are: policy-0, policy-1." in refused.stderr) == (1, True)
