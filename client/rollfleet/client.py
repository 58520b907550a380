"""`Client` and `AsyncClient`: two thin faces on work that runs on the transport's loop."""

import asyncio
import logging
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, overload
from urllib.parse import quote, urlencode

from rollfleet.calls import Calls
from rollfleet.channel import Channel, Question
from rollfleet.errors import InvalidRequestError
from rollfleet.feed import Feed, VersionWatch
from rollfleet.prompts import AskMaker, PromptLike, check_prompts
from rollfleet.pytorch import require_torch
from rollfleet.results import Groups
from rollfleet.sessions import Trajectory, open_session, trajectory
from rollfleet.staleness import StalenessBudget
from rollfleet.streams import AsyncStream, Stream
from rollfleet.transport import DEFAULT_TIMEOUT_S, Transport
from rollfleet.wire.sessions import DEFAULT_TTL_S, Session
from rollfleet.wire.status import FleetStatus

if TYPE_CHECKING:
    from rollfleet.weights.publisher import Publisher

log = logging.getLogger(__name__)

_POLICY = "policy"


class _Base:
    def __init__(self, url: str | None = None, token: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> None:
        """`url` and `token` default to ROLLFLEET_URL and ROLLFLEET_TOKEN.

        `timeout` is how many seconds a call waits for a fleet that is unreachable or has no engine.
        """
        self._transport = Transport(url, token, timeout)
        self._calls = Calls(self._transport)
        self._versions = VersionWatch()
        self._publisher: Publisher | None = None

    @property
    def url(self) -> str:
        return self._transport.url

    async def _generate(self, pool: str, questions: list[Question]) -> Groups:
        return Groups(await self._calls.answer(pool, questions))

    async def _score(self, pool: str, questions: list[Question]) -> list[list[float]]:
        return [sample.scores or [] for sample in (await self._generate(pool, questions)).samples]

    async def _status(self) -> FleetStatus:
        return await self._transport.fetch(FleetStatus, "GET", "/v1/status")

    async def _drain(self, engine: str) -> None:
        await self._transport.request("POST", f"/v1/engines/{quote(str(engine), safe='')}/drain")

    async def _change_sleep(self, route: str, **arguments: object) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        await self._transport.request("POST", f"/{route}?{urlencode(given, doseq=True)}")

    async def _rollback(self, version: int) -> int:
        from rollfleet.weights.api import rollback

        published = await rollback(self._transport, version)
        self._versions.see(published)
        return published

    def _feed(
        self, pool: str, maker: AskMaker, staleness: int | None, per_version: int | None, in_flight: int | None
    ) -> Feed:
        settings = (("max_staleness", staleness, 0), ("groups_per_version", per_version, 1))
        for name, value, least in (*settings, ("max_in_flight", in_flight, 1)):
            if value is not None and not (isinstance(value, int) and value >= least):
                raise InvalidRequestError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if staleness is not None and pool != _POLICY:
            raise InvalidRequestError("max_staleness applies to the policy alone: other pools never change.")
        budget = None if staleness is None else StalenessBudget(staleness, per_version)
        samples = maker.sampling.n if maker.sampling else 1
        return Feed(partial(Channel, self._transport, pool), self._versions, budget, samples, in_flight)

    def _publish(self, source: Any, wait: bool, options: Mapping[str, Any]) -> Future[int]:
        # Only trainers have torch, which the publisher imports.
        from rollfleet.weights.publisher import Publisher

        self._publisher = self._publisher or Publisher(self._transport)
        # Noted first: a tick may announce the new version before `publish` returns.
        self._transport.loop.call_soon_threadsafe(self._versions.begin)
        try:
            uploaded = self._publisher.publish(source, **options)
        except BaseException:
            self._transport.loop.call_soon_threadsafe(self._versions.end, None)
            raise
        published: Future[int] = Future()
        published.set_running_or_notify_cancel()
        uploaded.add_done_callback(partial(self._settle, published, wait))
        return published

    def _settle(self, published: Future[int], awaited: bool, uploaded: Future[int]) -> None:
        """Streams hear of the version before the trainer does."""
        error = uploaded.exception()
        with suppress(RuntimeError):  # The client has been closed.
            self._transport.loop.call_soon_threadsafe(self._versions.end, None if error else uploaded.result())
        if error is None:
            published.set_result(uploaded.result())
            return
        if not awaited:
            log.error("A publish with wait=False has failed: %s", error)
        published.set_exception(error)

    def _close(self) -> None:
        try:
            if self._publisher is not None:
                self._publisher.close()
        finally:
            self._publisher = None
            self._transport.close()


def _questions(prompts: Iterable[PromptLike], arguments: Mapping[str, Any] | None) -> list[Question]:
    check_prompts(prompts)
    maker = AskMaker(arguments)
    return [Question.of(*maker.make(index, prompt)) for index, prompt in enumerate(prompts)]


class Client(_Base):
    def generate(self, prompts: Iterable[PromptLike], *, pool: str = _POLICY, **sampling: Any) -> Groups:
        """A group of `n` samples for each prompt, in the prompts' order."""
        return self._transport.run(self._generate(pool, _questions(prompts, sampling)))

    def stream(
        self,
        prompts: Iterable[PromptLike],
        *,
        pool: str = _POLICY,
        max_staleness: int | None = None,
        groups_per_version: int | None = None,
        max_in_flight: int | None = None,
        **sampling: Any,
    ) -> Stream:
        """Groups as they finish. No token of one is more than `max_staleness` versions old when it is handed over."""
        check_prompts(prompts)
        maker = AskMaker(sampling)
        feed = self._feed(pool, maker, max_staleness, groups_per_version, max_in_flight)
        return Stream(self._transport, feed, maker, prompts)

    def score(self, prompts: Iterable[PromptLike], *, pool: str) -> list[list[float]]:
        """A reward model's outputs for each prompt, before any activation."""
        return self._transport.run(self._score(pool, _questions(prompts, None)))

    @overload
    def publish(self, source: Any, *, wait: Literal[True] = True, **options: Any) -> int: ...
    @overload
    def publish(self, source: Any, *, wait: Literal[False], **options: Any) -> Future[int]: ...
    def publish(self, source: Any, *, wait: bool = True, **options: Any) -> int | Future[int]:
        """Make `source` the next version. With `wait=False`, returns a future once its weights may change again."""
        require_torch("publish")
        published = self._publish(source, wait, options)
        return published.result() if wait else published

    def rollback(self, version: int) -> int:
        """Publish the weights of `version` as a new version."""
        return self._transport.run(self._rollback(version))

    def sleep(self, level: int = 1, *, pool: str | None = None) -> None:
        """Free the GPUs of a pool, or of all. Level 1 moves weights to the host, and level 2 discards them."""
        self._transport.run(self._change_sleep("sleep", level=level, pool=pool))

    def wake_up(self, tags: Sequence[str] | None = None, *, pool: str | None = None) -> None:
        """Bring back "weights", at the latest version, or "kv_cache". Sampling resumes once both are back."""
        self._transport.run(self._change_sleep("wake_up", tags=tags, pool=pool))

    def open_session(self, ttl: float = DEFAULT_TTL_S) -> Session:
        """Chats sent to its `base_url` are recorded. It is dropped after `ttl` seconds without use."""
        return self._transport.run(open_session(self._transport, ttl))

    def trajectory(self, session: Session | str, *, close: bool = True) -> Trajectory:
        """The tokens of a session's finished turns."""
        return self._transport.run(trajectory(self._transport, session, close))

    def status(self) -> FleetStatus:
        return self._transport.run(self._status())

    def drain(self, engine: str) -> None:
        """Move an engine's samples elsewhere and stop it. The fleet then starts a new one."""
        self._transport.run(self._drain(engine))

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base):
    """`Client` for asyncio."""

    async def generate(self, prompts: Iterable[PromptLike], *, pool: str = _POLICY, **sampling: Any) -> Groups:
        return await self._transport.wait(self._generate(pool, _questions(prompts, sampling)))

    def stream(
        self,
        prompts: Iterable[PromptLike] | AsyncIterable[PromptLike],
        *,
        pool: str = _POLICY,
        max_staleness: int | None = None,
        groups_per_version: int | None = None,
        max_in_flight: int | None = None,
        **sampling: Any,
    ) -> AsyncStream:
        check_prompts(prompts)
        maker = AskMaker(sampling)
        feed = self._feed(pool, maker, max_staleness, groups_per_version, max_in_flight)
        return AsyncStream(self._transport, feed, maker, prompts)

    async def score(self, prompts: Iterable[PromptLike], *, pool: str) -> list[list[float]]:
        return await self._transport.wait(self._score(pool, _questions(prompts, None)))

    @overload
    async def publish(self, source: Any, *, wait: Literal[True] = True, **options: Any) -> int: ...
    @overload
    async def publish(self, source: Any, *, wait: Literal[False], **options: Any) -> asyncio.Future[int]: ...
    async def publish(self, source: Any, *, wait: bool = True, **options: Any) -> int | asyncio.Future[int]:
        require_torch("publish")
        import torch

        # A new thread starts on device 0 and the default stream, where it would race with the trainer's kernels.
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        def begin() -> Future[int]:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                return self._publish(source, wait, options)

        published = asyncio.wrap_future(await asyncio.to_thread(begin))
        return await published if wait else published

    async def rollback(self, version: int) -> int:
        return await self._transport.wait(self._rollback(version))

    async def sleep(self, level: int = 1, *, pool: str | None = None) -> None:
        await self._transport.wait(self._change_sleep("sleep", level=level, pool=pool))

    async def wake_up(self, tags: Sequence[str] | None = None, *, pool: str | None = None) -> None:
        await self._transport.wait(self._change_sleep("wake_up", tags=tags, pool=pool))

    async def open_session(self, ttl: float = DEFAULT_TTL_S) -> Session:
        return await self._transport.wait(open_session(self._transport, ttl))

    async def trajectory(self, session: Session | str, *, close: bool = True) -> Trajectory:
        return await self._transport.wait(trajectory(self._transport, session, close))

    async def status(self) -> FleetStatus:
        return await self._transport.wait(self._status())

    async def drain(self, engine: str) -> None:
        await self._transport.wait(self._drain(engine))

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
