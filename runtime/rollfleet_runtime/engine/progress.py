"""What the gateway hears of unfinished samples. It continues them from there if this engine is lost."""

import asyncio
from collections.abc import Callable, Collection

import msgspec

from rollfleet_runtime.engine.running import Running
from rollfleet_runtime.link.messages import Progress, Stepped

# A message costs ten times as much as a token in it, all the way to the client.
STREAM_GAP_S = 0.1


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


class StreamWriter:
    """Sends a streamed sample's first tokens at once, and the later ones of all such samples together."""

    def __init__(self, send: Callable[[Stepped], None]) -> None:
        self._send = send
        self._unsent: set[Running] = set()

    def note(self, sample: Running) -> None:
        if not sample.reported:
            self.flush(sample)
            return
        if not self._unsent:
            asyncio.get_running_loop().call_later(STREAM_GAP_S, self._flush_all)
        self._unsent.add(sample)

    def flush(self, sample: Running) -> None:
        if sample.streams and len(sample.ids) > sample.reported:
            self._send(Stepped(sample.ticket, sample.tokens(sample.reported)))
            sample.reported = len(sample.ids)

    def forget(self, sample: Running) -> None:
        self._unsent.discard(sample)

    def _flush_all(self) -> None:
        while self._unsent:
            self.flush(self._unsent.pop())
