"""The commands that run a fleet on this machine, and look after a running one."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from rollfleet.cli.options import Token, Url, reported_errors
from rollfleet.errors import InvalidRequestError

commands = typer.Typer()

_NO_ENGINES = """Running engines needs Ray and vLLM, which need Python 3.14: `uv venv --python 3.14`.
There, with SOURCE as the URL of Rollfleet's repository or wheel, run
  for a GPU: uv pip install --compile-bytecode "rollfleet[gpu] @ $SOURCE"
  for a CPU: echo torch==2.13.0 | uv pip install --compile-bytecode --overrides - "rollfleet[cpu] @ $SOURCE"
""".strip()


@commands.command()
def up(
    file: Annotated[Path, typer.Argument(help="A RolloutCluster manifest.", show_default=False)],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on loopback. 0 picks a free one.")] = 8000,
    state_dir: Annotated[
        Path | None, typer.Option(help="Holds published weights, the URL and the token. Default: .rollfleet/NAME.")
    ] = None,
    standby: Annotated[bool, typer.Option(help="Keep a warm replacement, of about 2 GB, for each engine.")] = True,
) -> None:
    """Run a manifest on this machine until interrupted. Takes its token from ROLLFLEET_TOKEN, or makes one."""
    from rollfleet.manifest import read_manifest

    with reported_errors():
        cluster = read_manifest(file)
        if not (find_spec("ray") and find_spec("vllm")):
            raise InvalidRequestError(_NO_ENGINES)
        from rollfleet_runtime.local.up import run_fleet

        folder = (state_dir or Path(".rollfleet", cluster.metadata.name)).absolute()
        raise typer.Exit(run_fleet(cluster.spec, port, folder, standby, typer.echo))


@commands.command()
def drain(
    engine: Annotated[str, typer.Argument(help="An engine's name, as `status` shows it.")],
    url: Url = None,
    token: Token = None,
) -> None:
    """Move an engine's samples elsewhere and stop it. The fleet then starts a new one."""
    from rollfleet.client import Client

    with reported_errors(), Client(url, token) as client:
        client.drain(engine)
    typer.echo(f"Drained {engine}.")
