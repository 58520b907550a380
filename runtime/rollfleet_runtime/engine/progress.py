"""Progress records, from which the gateway continues samples if this engine is lost."""

from collections.abc import Collection

import msgspec

from rollfleet_runtime.engine.running import Running
from rollfleet_runtime.link.messages import Progress


class ProgressWriter:
    """Sends only new tokens, until most of what the gateway holds belongs to finished samples. Then it starts afresh.

    So each token is sent about twice, and the gateway holds about twice the running tokens, however long samples are.
    """

    def __init__(self) -> None:
        self._held = 0

    def write(self, samples: Collection[Running]) -> Progress:
        whole = self._held > 2 * sum(sample.reported - sample.began_at for sample in samples)
        if whole:
            self._held = 0
        records = {}
        for sample in samples:
            start = sample.began_at if whole else sample.reported
            sample.reported = len(sample.ids)
            if sample.reported > start:
                records[sample.ticket] = sample.tokens(start)
                self._held += sample.reported - start
        return Progress(msgspec.msgpack.encode(records) if records else b"", whole)
