"""Counts of what has happened since this gateway started. Nothing here runs for each token or each sample."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily

from rollfleet_runtime.link.messages import Cause, Usage

_PAUSE_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30)
_UPDATE_BUCKETS = (0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180)
_STALENESS_BUCKETS = (0, 1, 2, 3, 4, 6, 8, 16, 32)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Staleness:
    """A histogram whose observation is one addition, since the gateway makes one for each group."""

    def __init__(self) -> None:
        self.groups: Tally[int] = Tally()

    def collect(self) -> Iterator[HistogramMetricFamily]:
        seen = self.groups.items()
        buckets = [(f"{bound:.1f}", sum(n for age, n in seen if age <= bound)) for bound in _STALENESS_BUCKETS]
        yield HistogramMetricFamily(
            "rollfleet_group_staleness_versions",
            "How many versions old a policy group's oldest token is when the group ends.",
            buckets=[*buckets, ("+Inf", self.groups.total())],
            sum_value=sum(age * n for age, n in seen),
        )


class Meters:
    """A series starts at 0 as soon as its pool or engine is known, or Prometheus would miss its first rise."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.staleness = Staleness()
        self.registry.register(self.staleness)
        each = ("pool", "engine")
        self._tokens = self._counter("generated_tokens", "Tokens sampled.", *each)
        self._samples = self._counter("finished_samples", "Samples finished.", *each)
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of the prompts that were started.", *each)
        self._cached_tokens = self._counter("cached_prompt_tokens", "Prompt tokens found in the prefix cache.", *each)
        self._failures = self._counter("failed_groups", "Groups that an engine refused or could not finish.", "pool")
        self._restarts = self._counter("engine_restarts", "Engines that were lost or did not start.", "pool", "cause")
        self._update_bytes = self._counter("update_bytes", "Bytes stored for published versions.")
        self._update_seconds = self._histogram(
            "update_seconds", "From the end of an upload until its version is served.", _UPDATE_BUCKETS
        )
        self._pauses = self._histogram(
            "update_pause_seconds", "How long an engine stops to change its weights.", _PAUSE_BUCKETS
        )

    def add_pool(self, pool: str) -> None:
        self._failures.labels(pool)
        for cause in get_args(Cause):
            self._restarts.labels(pool, cause)

    def add_engine(self, pool: str, engine: str) -> Callable[[Usage], None]:
        counters = (self._tokens, self._samples, self._prompt_tokens, self._cached_tokens)
        tokens, samples, prompt_tokens, cached_tokens = (counter.labels(pool, engine) for counter in counters)

        def note(usage: Usage) -> None:
            tokens.inc(usage.tokens)
            samples.inc(usage.samples)
            prompt_tokens.inc(usage.prompt_tokens)
            cached_tokens.inc(usage.cached_tokens)
            for seconds in usage.pauses:
                self._pauses.observe(seconds)

        return note

    def note_failed_group(self, pool: str) -> None:
        self._failures.labels(pool).inc()

    def note_restart(self, pool: str, cause: Cause) -> None:
        self._restarts.labels(pool, cause).inc()

    def note_version(self, size: int, seconds: float) -> None:
        self._update_bytes.inc(size)
        self._update_seconds.observe(seconds)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"rollfleet_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"rollfleet_{name}", meaning, buckets=buckets, registry=self.registry)
