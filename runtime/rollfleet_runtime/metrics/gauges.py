"""The fleet as it stands. A scrape reads what engines last reported, so it never waits for one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from prometheus_client.core import GaugeMetricFamily

from rollfleet.manifest import POLICY
from rollfleet.wire.status import EngineState, FleetStatus
from rollfleet_runtime.fleet.fleet import Fleet

# Label values, then the reading.
_Row = tuple[Sequence[str], float]


class Gauges:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._fleet.status()
        yield GaugeMetricFamily("rollfleet_version", "The latest published version.", status.version)
        lags = [([POLICY, engine.name], status.version - engine.version) for engine in self._fleet.roster.awake()]
        yield _gauge("rollfleet_version_lag", "Versions that an awake engine is behind.", ["pool", "engine"], lags)
        yield from _pool_gauges(status)
        yield from _engine_gauges(status)
        yield from _stock_gauges(self._fleet)


def _pool_gauges(status: FleetStatus) -> Iterator[GaugeMetricFamily]:
    counts = Counter((engine.pool, engine.state) for engine in status.engines)
    keys = [(pool.name, state) for pool in status.pools for state in get_args(EngineState)]
    yield _gauge("rollfleet_engines", "Engines in each state.", ["pool", "state"], [(key, counts[key]) for key in keys])
    for name, meaning, field in (
        ("rollfleet_wanted_engines", "The pool's replicas.", "replicas"),
        ("rollfleet_waiting_samples", "Samples that no engine holds yet.", "waiting"),
    ):
        yield _gauge(name, meaning, ["pool"], [([pool.name], getattr(pool, field)) for pool in status.pools])


def _engine_gauges(status: FleetStatus) -> Iterator[GaugeMetricFamily]:
    admitted = {(engine.pool, engine.name): engine for engine in status.engines if engine.version is not None}
    for name, meaning, field in (
        ("rollfleet_running_samples", "Samples that the engine holds.", "samples"),
        ("rollfleet_kv_cache_usage_ratio", "The share of the engine's KV cache in use.", "kv_cache_usage"),
        ("rollfleet_engine_stalled", "1 while the engine's step is overdue.", "stalled"),
    ):
        yield _gauge(name, meaning, ["pool", "engine"], [(key, getattr(each, field)) for key, each in admitted.items()])


def _stock_gauges(fleet: Fleet) -> Iterator[GaugeMetricFamily]:
    """The policy under vLLM's names, by which stock trainers size their load."""
    engines = fleet.roster.running(POLICY)
    sizes = [([engine.name, str(engine.info.kv_cache_tokens)], 1) for engine in engines]
    usage = [([engine.name], engine.usage.kv_cache_usage) for engine in engines]
    held = [([engine.name], len(engine.lane.running)) for engine in engines]
    waiting = [(["gateway"], fleet.router(POLICY).waiting)]
    yield _gauge("vllm:cache_config_info", "The size of a KV cache.", ["engine", "kv_cache_size_tokens"], sizes)
    yield _gauge("vllm:kv_cache_usage_perc", "The share of a KV cache in use.", ["engine"], usage)
    yield _gauge("vllm:num_requests_running", "Samples that an engine holds.", ["engine"], held)
    yield _gauge("vllm:num_requests_waiting", "Samples that no engine holds yet.", ["engine"], waiting)


def _gauge(name: str, meaning: str, labels: list[str], rows: Iterable[_Row]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for values, reading in rows:
        family.add_metric(values, reading)
    return family
