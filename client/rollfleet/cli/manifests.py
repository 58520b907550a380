"""`rollfleet validate` and `rollfleet render`. Neither needs a cluster."""

from pathlib import Path
from typing import Annotated

import typer

from rollfleet.cli.options import reported_errors

commands = typer.Typer()

File = Annotated[Path, typer.Argument(help="A YAML or JSON file that holds RolloutClusters.", show_default=False)]


@commands.command()
def validate(file: File) -> None:
    """Check a manifest by the rules that `kubectl apply` holds it to."""
    from rollfleet.manifest import read_manifests

    with reported_errors():
        for cluster in read_manifests(file):
            typer.echo(f"RolloutCluster {cluster.metadata.name} is valid.")


@commands.command()
def render(file: File) -> None:
    """Print the Kubernetes objects that a manifest becomes. The Secret is shown without its tokens."""
    from rollfleet.manifest import read_manifests
    from rollfleet.manifest.documents import dump_documents
    from rollfleet_operator.objects import preview_objects

    with reported_errors():
        objects = [body for cluster in read_manifests(file) for body in preview_objects(cluster)]
    typer.echo(dump_documents(objects), nl=False)
