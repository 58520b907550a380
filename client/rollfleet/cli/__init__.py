"""The `rollfleet` command. Each command imports what it needs when it runs, so that all of them start quickly."""

from typing import Annotated

import typer

from rollfleet.cli import fleet, manifests, profile, status, weights

app = typer.Typer(
    help="Run a fleet of vLLM engines that always samples from the trainer's weights.",
    epilog="Start with: rollfleet up fleet.yaml. Each command has its own --help.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
    # A traceback's locals would show the token.
    pretty_exceptions_enable=False,
)
app.add_typer(fleet.commands)
app.add_typer(status.commands)
app.add_typer(profile.commands)
app.add_typer(manifests.commands)
app.add_typer(weights.commands)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"rollfleet {version('rollfleet')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    pass
