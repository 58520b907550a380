"""`rollfleet status`."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from time import sleep
from typing import Annotated

import typer

from rollfleet.cli.options import Token, Url, reported_errors
from rollfleet.errors import UnavailableError

commands = typer.Typer()

_TIMEOUT_S = 5.0
_REFRESH_S = 1.0


@commands.command()
def status(
    url: Url = None,
    token: Token = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh each second, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the reply of /v1/status.")] = False,
) -> None:
    """Show the fleet's version, its pools and its engines."""
    from rollfleet.cli.status_view import show_json, show_tables
    from rollfleet.transport import Transport
    from rollfleet.wire.status import FleetStatus

    with reported_errors(), closing(Transport(url, token, _TIMEOUT_S)) as transport:

        def read() -> FleetStatus:
            return transport.run(transport.fetch(FleetStatus, "GET", "/v1/status"))

        first = read()
        with suppress(KeyboardInterrupt):
            (show_json if as_json else show_tables)(first, _refreshes(read) if watch else None)


def _refreshes[T](read: Callable[[], T]) -> Iterator[T | UnavailableError]:
    """A gateway that has answered once is waited for, however long it is away."""
    while True:
        sleep(_REFRESH_S)
        try:
            yield read()
        except UnavailableError as error:
            yield error
