"""The `rollfleet` command. Each command imports what it needs when it runs, so that all of them start quickly."""

import typer

from rollfleet.cli import fleet, manifests, weights

app = typer.Typer(
    help="Run a fleet of vLLM engines that always samples from the trainer's weights.",
    no_args_is_help=True,
    # A traceback's locals would show the token.
    pretty_exceptions_enable=False,
)
app.add_typer(fleet.commands)
app.add_typer(manifests.commands)
app.add_typer(weights.commands)
