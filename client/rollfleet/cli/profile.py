"""`rollfleet profile`."""

import io
from contextlib import closing
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from rollfleet.cli.options import Token, Url, reported_errors
from rollfleet.errors import InvalidRequestError
from rollfleet.wire.limits import MAX_PROFILE_SECONDS, MAX_PROFILE_STEPS, PROFILE_SECONDS, PROFILE_STEPS

commands = typer.Typer()


@commands.command()
def profile(
    engine: Annotated[str, typer.Argument(help="An engine's name, as `status` shows it.", show_default=False)],
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder to write the traces in.")
    ] = Path(),
    steps: Annotated[int, typer.Option(min=1, max=MAX_PROFILE_STEPS, help="How many steps to trace.")] = PROFILE_STEPS,
    seconds: Annotated[
        int, typer.Option(min=1, max=MAX_PROFILE_SECONDS, help="How long to wait for those steps.")
    ] = PROFILE_SECONDS,
    url: Url = None,
    token: Token = None,
) -> None:
    """Trace a busy engine's next steps with vLLM's profiler. Writes a file for each rank, which Perfetto opens."""
    import zipfile

    from rollfleet.transport import Transport

    route = f"/v1/engines/{quote(engine, safe='')}/profile?steps={steps}&seconds={seconds}"
    with reported_errors(), closing(Transport(url, token)) as transport:
        reply = transport.run(transport.request("POST", route))
        try:
            with zipfile.ZipFile(io.BytesIO(reply)) as traces:
                for name in traces.namelist():
                    typer.echo(f"Wrote {traces.extract(name, output)}")
        except OSError as error:
            raise InvalidRequestError(f"Cannot write in {output}: {error}. Pass another --output.") from None
