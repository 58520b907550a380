"""`kubectl rollfleet`: the same commands, with a RolloutCluster's name in place of a URL and a token."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from copy import copy
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.models import CommandInfo

from rollfleet import cli
from rollfleet.cli.options import reported_errors
from rollfleet.cli.tunnel import ClusterFleet
from rollfleet.errors import InvalidRequestError

Name = Annotated[str, typer.Argument(metavar="NAME", help="The RolloutCluster's name.", show_default=False)]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Its namespace. Default: the context's.")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context. Default: the current one.")]
Kubeconfig = Annotated[str | None, typer.Option(help="The kubeconfig file. Default: kubectl's.")]

_CONNECTION = {"url", "token"}

app = typer.Typer(
    help="Work with a fleet on Kubernetes by its name, from anywhere that kubectl works.",
    epilog="Start with: kubectl rollfleet status NAME. Each command has its own --help.",
    no_args_is_help=True,
    add_completion=False,
    context_settings=cli.app.info.context_settings,
    pretty_exceptions_enable=cli.app.pretty_exceptions_enable,
)
app.registered_callback = cli.app.registered_callback


def main() -> None:
    # Exiting, unlike being killed, also ends the port-forward.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="kubectl rollfleet")


def _find(
    fleet_name: Name, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> ClusterFleet:
    given = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    fleet = ClusterFleet(fleet_name, [f"--{flag}={value}" for flag, value in given.items() if value is not None])
    if fleet.problem:
        typer.echo(f"{fleet_name} is not ready. {fleet.problem}", err=True)
    return fleet


def _by_name(command: Callable[..., Any]) -> Callable[..., None]:
    """The command with `_find`'s parameters in place of `url` and `token`."""
    name, *flags = finding = signature(_find).parameters.values()
    own = [found for found in signature(command).parameters.values() if found.name not in _CONNECTION]

    @wraps(command)
    def connected(**arguments: Any) -> None:
        with reported_errors():
            fleet = _find(**{found.name: arguments.pop(found.name) for found in finding})
            token = fleet.token()
            with fleet.forwarded() as url:
                command(url=url, token=token, **arguments)

    parameters = [found.replace(kind=Parameter.KEYWORD_ONLY) for found in (name, *own, *flags)]
    vars(connected)["__signature__"] = Signature(parameters)
    connected.__annotations__ = {found.name: found.annotation for found in parameters}
    return connected


def _commands(group: typer.Typer) -> Iterator[CommandInfo]:
    yield from map(copy, group.registered_commands)
    for inner in group.registered_groups:
        yield from _commands(inner.typer_instance) if inner.typer_instance else []


for _command in _commands(cli.app):
    if _command.callback and signature(_command.callback).parameters.keys() >= _CONNECTION:
        _command.callback = _by_name(_command.callback)
    app.registered_commands.append(_command)


@app.command("token")
def print_token(
    fleet_name: Name, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Print the fleet's token."""
    with reported_errors():
        typer.echo(_find(fleet_name, namespace, context, kubeconfig).token())


@app.command()
@_by_name
def run(
    program: Annotated[list[str], typer.Argument(help="A program and its arguments, after --.", show_default=False)],
    url: str,
    token: str,
) -> None:
    """Run a program on this machine with ROLLFLEET_URL and ROLLFLEET_TOKEN set for the fleet."""
    try:
        child = subprocess.Popen(program, env=os.environ | {"ROLLFLEET_URL": url, "ROLLFLEET_TOKEN": token})
    except OSError as error:
        raise InvalidRequestError(f"Cannot run {program[0]}: {error.strerror}.") from None
    # The program may need the fleet while it stops. Ctrl-C reaches it from the terminal.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    code = child.wait()
    raise typer.Exit(code if code >= 0 else 128 - code)
