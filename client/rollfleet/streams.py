"""Groups as they finish, from a source of prompts that is read only as fast as it is needed."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable
from itertools import islice
from typing import Self, SupportsIndex

from rollfleet.channel import Question
from rollfleet.errors import InvalidRequestError
from rollfleet.feed import Feed, Hungry
from rollfleet.prompts import AskMaker, PromptLike
from rollfleet.results import Group, Groups
from rollfleet.transport import Transport


class _Stream:
    def __init__(self, transport: Transport, feed: Feed, maker: AskMaker) -> None:
        self._transport = transport
        self._feed = feed
        self._maker = maker
        self._read = 0
        self._offered: list[Question] = []
        self._exhausted = False
        # Groups that an interrupted `take` had gathered go to the next one.
        self._gathered: list[Group] = []

    @property
    def resampled(self) -> int:
        """Groups that were sampled again because the trainer published faster than expected."""
        return self._feed.discarded

    def _offer(self, prompt: PromptLike) -> None:
        self._read += 1
        self._offered.append(Question.of(*self._maker.make(self._read - 1, prompt)))

    async def _gather(self, count: int) -> Hungry | None:
        """On the transport's loop: gather until `count` groups are there, the stream ends, or prompts are needed."""
        if not (isinstance(count, SupportsIndex) and count >= 0):
            raise InvalidRequestError(f"take needs a whole number of groups, not {count!r}.")
        while len(self._gathered) < count:
            offered, self._offered = self._offered, []
            step = await self._feed.advance(offered, self._exhausted, count - len(self._gathered))
            if not isinstance(step, Group):
                return step
            self._gathered.append(step)
        return None

    def _hand_over(self, count: int) -> Groups:
        groups = Groups(self._gathered[:count])
        del self._gathered[:count]
        return groups

    def __del__(self) -> None:
        if self._transport.is_open:
            self._transport.submit(self._feed.close())


class Stream(_Stream):
    """Iterate over it, or `take` a step's groups. Closing it cancels the unfinished ones."""

    def __init__(self, transport: Transport, feed: Feed, maker: AskMaker, prompts: Iterable[PromptLike]) -> None:
        super().__init__(transport, feed, maker)
        self._prompts = iter(prompts)

    def take(self, count: int) -> Groups:
        """The next `count` groups to finish, or fewer at the end. The others keep running."""
        while hungry := self._transport.run(self._gather(count)):
            before = self._read
            for prompt in islice(self._prompts, hungry.prompts):
                self._offer(prompt)
            self._exhausted = self._read - before < hungry.prompts
        return self._hand_over(count)

    def close(self) -> None:
        if self._transport.is_open:
            self._transport.run(self._feed.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Group:
        if groups := self.take(1):
            return groups[0]
        self.close()
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Stream):
    """`Stream` for asyncio. Its prompts may come from an async iterable."""

    def __init__(
        self,
        transport: Transport,
        feed: Feed,
        maker: AskMaker,
        prompts: Iterable[PromptLike] | AsyncIterable[PromptLike],
    ) -> None:
        super().__init__(transport, feed, maker)
        self._prompts = aiter(prompts) if isinstance(prompts, AsyncIterable) else _as_async(prompts)

    async def take(self, count: int) -> Groups:
        while hungry := await self._transport.wait(self._gather(count)):
            try:
                for _ in range(hungry.prompts):
                    self._offer(await anext(self._prompts))
            except StopAsyncIteration:
                self._exhausted = True
        return self._hand_over(count)

    async def close(self) -> None:
        if self._transport.is_open:
            await self._transport.wait(self._feed.close())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        if groups := await self.take(1):
            return groups[0]
        await self.close()
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _as_async(prompts: Iterable[PromptLike]) -> AsyncIterator[PromptLike]:
    for prompt in prompts:
        yield prompt
