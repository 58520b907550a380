"""A fleet's status on a terminal, or in a pipe. `later` gives what follows the first one, when it is watched."""

import sys
from collections.abc import Iterable

import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from rollfleet.errors import UnavailableError
from rollfleet.wire.status import EngineStatus, FleetStatus

Later = Iterable[FleetStatus | UnavailableError] | None

_NUMBERS = ("VERSION", "SAMPLES", "TOK/S", "KV", "RESTARTS")
_COLOURS = {"ready": "green", "failed": "red", "stalled": "red"}
_PIPE_WIDTH = 10_000


def show_json(first: FleetStatus, later: Later) -> None:
    print(msgspec.json.format(msgspec.json.encode(first), indent=2 if later is None else 0).decode(), flush=True)
    for seen in later or ():
        if isinstance(seen, UnavailableError):
            print(seen, file=sys.stderr, flush=True)
        else:
            print(msgspec.json.encode(seen).decode(), flush=True)


def show_tables(first: FleetStatus, later: Later) -> None:
    console = Console()
    if later is not None and console.is_terminal:
        with Live(_view(first), console=console, auto_refresh=False) as live:
            for seen in later:
                live.update(_view(seen), refresh=True)
        return
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(_view(first))
    for seen in later or ():
        console.print("", _view(seen))


def _view(fleet: FleetStatus | UnavailableError) -> Group:
    if isinstance(fleet, UnavailableError):
        return Group(Text(f"Waiting for the gateway. {fleet}", "yellow"))
    lines = [Text(f"Version {fleet.version}, " + ("ready" if fleet.ready else f"not ready: {fleet.problem}"), "bold")]
    for pool in fleet.pools:
        rate = sum(engine.tokens_per_second for engine in fleet.engines if engine.pool == pool.name)
        summary = f"{pool.ready} of {pool.replicas} ready, {rate:,.0f} tokens/s, {pool.waiting} samples waiting"
        lines.append(Text(f"{pool.name}: {summary}" + (f" ({pool.problem})" if pool.problem else "")))
    numbers = (Column(title, justify="right", no_wrap=True) for title in _NUMBERS)
    first = (Column(title, no_wrap=True) for title in ("NAME", "STATE"))
    table = Table(*first, *numbers, "UPDATES", Column("NODE", overflow="fold"), box=None, pad_edge=False)
    for engine in fleet.engines:
        table.add_row(*_cells(engine))
    losses = [Text(f"{each.name} last failed: {each.reason}", "dim") for each in fleet.engines if each.reason]
    return Group(*lines, table, *losses)


def _cells(engine: EngineStatus) -> list[Text]:
    state = "stalled" if engine.stalled else engine.state
    load = (engine.samples, f"{engine.tokens_per_second:,.0f}", f"{engine.kv_cache_usage:.0%}")
    rest = (engine.version, *load, engine.restarts, engine.update_path, engine.node)
    coloured = Text(state, _COLOURS.get(state, "yellow"))
    return [Text(engine.name), coloured, *(Text("-" if value is None else str(value)) for value in rest)]
