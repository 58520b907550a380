"""One client's prompts in one pool: rendered, checked, routed, and answered once each. Every sampling route uses it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from rollfleet.errors import InvalidRequestError, SampleError
from rollfleet.manifest import POLICY
from rollfleet.wire.failure import Failure
from rollfleet.wire.samples import Ask, Chat, Completion, Finished, Refused, Reply, Text, Tick, Tokens
from rollfleet_runtime.fleet.cluster import EngineLostError
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.link.messages import Features
from rollfleet_runtime.rollouts.work import Group

_RENDER_BATCH = 64
_RENDER_TRIES = 4
_RETRY_S = 0.1


class Call:
    def __init__(
        self,
        fleet: Fleet,
        pool: str,
        backlog: Backlog,
        on_tokens: Callable[[int, int, Tokens], None] | None = None,
        on_done: Callable[[int, int, msgspec.Raw], None] | None = None,
    ) -> None:
        """`on_tokens` and `on_done` are as in `Group`. They must not raise, nor close the call."""
        self._on_tokens, self._on_done = on_tokens, on_done
        self.has_replies = asyncio.Event()
        self._fleet = fleet
        self._pool = pool
        self._router = fleet.router(pool)
        self._backlog = backlog
        self._staleness = fleet.meters.staleness.groups
        self._replies: list[Reply] = []
        self._unfinished: dict[Group, tuple[bool, int]] = {}
        self._undelivered: list[tuple[int, int]] = []

    async def submit(
        self, asks: list[Ask], rendered: list[bytes] | None = None, features: Features | None = None
    ) -> None:
        """Waits while the gateway's backlog is full, and, for text not yet `rendered`, until an engine renders it."""
        batch: list[Group] = []
        for start in range(0, len(asks), _RENDER_BATCH):
            part = asks[start : start + _RENDER_BATCH]
            prompts = rendered[start : start + _RENDER_BATCH] if rendered else await self._ids_of(part)
            for ask, ids in zip(part, prompts, strict=True):
                if self._backlog.full:
                    self._route(batch)
                    await self._backlog.room()
                self._accept(ask, ids, features, batch)
            self._route(batch)
            await asyncio.sleep(0)

    @property
    def version(self) -> int:
        return self._fleet.weights.version if self._pool == POLICY else 0

    def tick(self) -> Tick:
        return self._fleet.tick(self._pool)

    @contextmanager
    def delivering(self) -> Iterator[list[Reply]]:
        """The replies so far. They count toward the backlog until they have been sent."""
        replies, self._replies = self._replies, []
        costs, self._undelivered = self._undelivered, []
        self.has_replies.clear()
        try:
            yield replies
        finally:
            self._backlog.remove(sum(samples for samples, _ in costs), sum(size for _, size in costs))

    def so_far(self) -> dict[tuple[int, int], Tokens]:
        """The tokens that are known of each sample of each unfinished group, by the prompt's index and its own."""
        samples = [sample for group in self._unfinished for sample in group.samples]
        lanes = {sample.lane for sample in samples if sample.lane}
        reported = {sample: tokens for lane in lanes for sample, tokens in lane.reported_tokens().items()}
        known = {(each.group.index, each.index): reported.get(each) or each.prefix or Tokens() for each in samples}
        for group in self._unfinished:
            for index, completion in group.completions.items():
                known[group.index, index] = msgspec.msgpack.decode(completion, type=Completion).tokens
        return known

    def close(self) -> None:
        """Cancel what is unfinished."""
        self._cancel(list(self._unfinished))
        with self.delivering():
            pass

    def withdraw(self, indices: set[int]) -> None:
        if indices:
            self._cancel([group for group in self._unfinished if group.index in indices])

    def _cancel(self, groups: list[Group]) -> None:
        self._backlog.remove(sum(group.size for group in groups), sum(self._unfinished.pop(each)[1] for each in groups))
        self._router.cancel(groups)

    def _accept(self, ask: Ask, ids: bytes | Failure, features: Features | None, batch: list[Group]) -> None:
        if isinstance(ids, Failure):
            self._reply(Refused(ask.index, ids))
            return
        try:
            # Engines check too, but only when the prompt's turn comes.
            if limits := self._fleet.limits.get(self._pool):
                limits.check(ids, ask.sampling)
        except InvalidRequestError as error:
            self._reply(Refused(ask.index, Failure.of(error)))
            return
        media = ask.content if isinstance(ask.content, Chat) and ask.content.has_media else features
        group = Group(ask.index, ids, ask.sampling, self._end, media, ask.session, self._on_tokens, self._on_done)
        size = len(ids) + (len(msgspec.msgpack.encode(media)) if media else 0)
        self._unfinished[group] = (ids is not ask.content, size)
        self._backlog.add(group.size, size)
        batch.append(group)

    def _route(self, batch: list[Group]) -> None:
        self._router.submit(batch)
        batch.clear()

    def _end(self, group: Group, failure: Failure | None) -> None:
        was_rendered, size = self._unfinished.pop(group)
        self._undelivered.append((group.size, size))
        if failure is None:
            if self._pool == POLICY:
                self._staleness[self._fleet.weights.version - group.oldest_version] += 1
            completions = [group.completions[index] for index in range(group.size)]
            self._reply(Finished(group.index, group.prompt_ids if was_rendered else None, completions))
        else:
            self._fleet.meters.note_failed_group(self._pool)
            self._reply(Refused(group.index, failure))

    def _reply(self, reply: Reply) -> None:
        self._replies.append(reply)
        self.has_replies.set()

    async def _ids_of(self, asks: list[Ask]) -> list[bytes | Failure]:
        rendered = iter(await self._render([ask.content for ask in asks if not isinstance(ask.content, bytes)]))
        return [ask.content if isinstance(ask.content, bytes) else next(rendered) for ask in asks]

    async def _render(self, prompts: list[Text | Chat]) -> list[bytes | Failure]:
        if not prompts:
            return []
        for _ in range(_RENDER_TRIES):
            while not (engines := self._fleet.serving(self._pool)):
                await asyncio.sleep(_RETRY_S)
            engine = min(engines, key=lambda engine: len(engine.lane.running))
            try:
                rendered: list[bytes | Failure] = await engine.call("render", prompts)
                return rendered
            except EngineLostError as error:
                failure = Failure.of(SampleError(f"{_RENDER_TRIES} engines failed while rendering it: {error}"))
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(engine.ended), 1)
        return [failure] * len(prompts)
