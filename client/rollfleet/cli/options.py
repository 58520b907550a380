"""What the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from rollfleet.errors import RollfleetError

Url = Annotated[str | None, typer.Option(help="The fleet's URL. Default: ROLLFLEET_URL, else http://127.0.0.1:8000.")]
Token = Annotated[str | None, typer.Option(help="The fleet's token. Default: ROLLFLEET_TOKEN.")]


@contextmanager
def reported_errors() -> Iterator[None]:
    """End the command with an error's message in place of its traceback."""
    try:
        yield
    except RollfleetError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
