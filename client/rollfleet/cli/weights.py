"""The commands about a running fleet's weights."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from rollfleet.cli.options import Token, Url, reported_errors

commands = typer.Typer()

Version = Annotated[int, typer.Argument(min=0, help="A version that the store still keeps. 0 is the manifest's model.")]


@commands.command()
def publish(
    path: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A checkpoint or adapter folder.")],
    url: Url = None,
    token: Token = None,
) -> None:
    """Publish a folder of safetensors as the next version. Needs torch."""
    from rollfleet.client import Client

    with reported_errors(), Client(url, token=token) as fleet:
        typer.echo(f"Published version {fleet.publish(path, snapshot='disk')}.")


@commands.command()
def rollback(version: Version, url: Url = None, token: Token = None) -> None:
    """Publish an earlier version's weights as the next version."""
    from rollfleet.transport import Transport
    from rollfleet.weights import api

    with reported_errors(), closing(Transport(url, token)) as transport:
        published = transport.run(api.rollback(transport, version))
    typer.echo(f"Published version {published}, with the weights of version {version}.")


@commands.command()
def export(
    version: Version,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    url: Url = None,
    token: Token = None,
) -> None:
    """Write a version as a checkpoint that transformers loads."""
    from rollfleet.transport import Transport
    from rollfleet.weights import api

    with reported_errors(), closing(Transport(url, token)) as transport:
        transport.run(api.export(transport, version, folder))
    typer.echo(f"Wrote version {version} to {folder}.")
