"""Brings engines to the latest version, each at its own pace.

An engine that is behind has one task, which stages and commits until it is not. Once `announce` returns, every engine
is at the announced version or later, or is held: it is given no new samples until it has caught up.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rollfleet.errors import WeightsError
from rollfleet_runtime.weights.history import History
from rollfleet_runtime.weights.records import Entry
from rollfleet_runtime.weights.targets import WeightTarget

log = logging.getLogger(__name__)

# How long the others may lag behind the first engine, beyond the time that it took, before they are held.
GRACE_S = 2.0
_STEP_S = 300.0
_SLOWEST_BYTES_PER_S = 10e6


@dataclass
class _Follower:
    target: WeightTarget
    task: asyncio.Task[None] = field(init=False)
    staged: asyncio.Event = field(default_factory=asyncio.Event)
    held: asyncio.Task[None] | None = None

    def hold(self) -> asyncio.Task[None]:
        self.held = self.held or asyncio.create_task(self.target.begin_update())
        return self.held


class Followers:
    def __init__(self, history: History) -> None:
        self._history = history
        self._behind: dict[int, _Follower] = {}
        self._calls: set[asyncio.Task[Any]] = set()

    async def admit(self, target: WeightTarget, on_current: Callable[[], None]) -> None:
        """For an engine that is not serving, so steps go straight into its weights."""
        while target.version < self._history.latest:
            steps = self._history.route(target.version, self._history.latest)
            with self._history.holding(steps):
                size, uploads = sum(step.size for step in steps), [step.upload for step in steps]
                await call(target, size, "replay", uploads, steps[-1].version)
                target.version = steps[-1].version
        on_current()

    async def verify(self, engines: Sequence[WeightTarget], entry: Entry) -> bool:
        """Stages an upload that is not yet a version. One engine's proof is enough. False if no engine could judge."""
        current = [target for target in engines if target.version == self._history.latest]
        return await self.ask(current, "stage", entry)

    async def ask(self, judges: Sequence[WeightTarget], method: str, entry: Entry) -> bool:
        verdicts = [self._spawn(call(target, entry.size, method, entry.upload)) for target in judges]
        for verdict in asyncio.as_completed(verdicts):
            try:
                refusal = await verdict
            except Exception as error:
                log.warning("An engine could not check version %d: %s", entry.version, error)
                continue
            if refusal is None:
                return True
            raise WeightsError(refusal)
        return False

    def discard(self, engines: Sequence[WeightTarget], entry: Entry) -> None:
        for target in engines:
            self._spawn(call(target, 0, "discard", entry.upload))

    async def let_finish(self, target: WeightTarget) -> None:
        if follower := self._behind.get(id(target)):
            await asyncio.wait([follower.task])

    async def any_caught_up(self, timeout: float) -> None:
        if tasks := [follower.task for follower in self._behind.values()]:
            await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    async def announce(self, engines: Sequence[WeightTarget], patience: float = 0.0) -> None:
        """Waits for engines to switch, but not for one that drains or stalls. `patience` is how long staging took."""
        followers = [self._follower(target) for target in engines if target.version < self._history.latest]
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_S + patience):
                for follower in [follower for follower in followers if not follower.held]:
                    await follower.staged.wait()
                    await asyncio.sleep(0)
                    if follower.held and follower.held.done():
                        await asyncio.wait([follower.task])
        for follower in followers:
            if not follower.task.done():
                follower.hold()
        await asyncio.sleep(0)

    async def close(self) -> None:
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    def _follower(self, target: WeightTarget) -> _Follower:
        if id(target) not in self._behind:
            follower = self._behind[id(target)] = _Follower(target)
            follower.task = self._spawn(self._follow(follower))
        return self._behind[id(target)]

    async def _follow(self, follower: _Follower) -> None:
        target = follower.target
        try:
            while target.version < self._history.latest:
                steps = self._history.route(target.version, self._history.latest)
                with self._history.holding(steps):
                    for step in steps:
                        await self._step(follower, step)
            target.end_update()
        except Exception as error:
            target.fail(f"its weight update failed: {error}")
        finally:
            del self._behind[id(target)]
            follower.staged.set()
            if follower.held:
                follower.held.cancel()

    async def _step(self, follower: _Follower, step: Entry) -> None:
        if refusal := await call(follower.target, step.size, "stage", step.upload):
            raise WeightsError(refusal)
        held = follower.hold()
        follower.staged.set()
        await held
        await call(follower.target, step.size, "commit", step.upload, step.version)
        follower.target.version = step.version

    def _spawn(self, work: Any) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task


def deadline_for(size: int) -> float:
    return _STEP_S + size / _SLOWEST_BYTES_PER_S


async def call(target: WeightTarget, size: int, method: str, *args: Any) -> Any:
    try:
        async with asyncio.timeout(deadline_for(size)):
            return await target.call_weights(method, *args)
    except TimeoutError:
        raise TimeoutError(f"{target.name} did not finish `{method}` in {deadline_for(size):.0f} s") from None
