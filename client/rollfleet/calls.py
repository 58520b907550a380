"""Calls of `generate` and `score`. Small ones that overlap share a channel, so that agents need no socket each."""

import asyncio

from rollfleet.channel import Channel, Question
from rollfleet.results import Group
from rollfleet.transport import Transport

# The gateway renders a connection's prompts in turn, so more sharing than this would make calls wait for each other.
_SHARED_PROMPTS = 64


class Calls:
    """Lives on the transport's loop."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lines: list[_Line] = []

    async def answer(self, pool: str, questions: list[Question]) -> list[Group]:
        """A group for each question, in their order. The first refusal cancels the rest."""
        line = next((line for line in self._lines if line.pool == pool and line.has_room(len(questions))), None)
        if line is None:
            self._lines.append(line := _Line(self._transport, pool))
        try:
            return await line.answer(questions)
        finally:
            if not line.calls:
                self._lines.remove(line)
                await line.close()


class _Line:
    """A channel, and who waits for each of its answers."""

    def __init__(self, transport: Transport, pool: str) -> None:
        self.pool = pool
        self.calls = 0
        self._channel = Channel(transport, pool)
        self._waiting: dict[int, asyncio.Future[Group]] = {}
        self._delivery = asyncio.create_task(self._deliver())

    def has_room(self, prompts: int) -> bool:
        # A call that joined during an outage would not get its whole timeout.
        return len(self._waiting) + prompts <= _SHARED_PROMPTS and self._channel.is_well

    async def answer(self, questions: list[Question]) -> list[Group]:
        loop = asyncio.get_running_loop()
        futures: dict[int, asyncio.Future[Group]] = {question.ticket: loop.create_future() for question in questions}
        self._waiting |= futures
        self.calls += 1
        try:
            self._channel.ask(questions)
            return await asyncio.gather(*futures.values())
        finally:
            self.calls -= 1
            self._channel.withdraw([ticket for ticket in futures if self._waiting.pop(ticket, None)])

    async def close(self) -> None:
        self._delivery.cancel()
        await self._channel.close()

    async def _deliver(self) -> None:
        try:
            while True:
                await self._channel.changed()
                while self._channel.answers:
                    answer = self._channel.answers.popleft()
                    self._settle(answer.question.ticket, answer.result)
        except Exception as error:
            for ticket in list(self._waiting):
                self._settle(ticket, error)

    def _settle(self, ticket: int, result: Group | Exception) -> None:
        # One that was cancelled stays until its call withdraws it.
        if (future := self._waiting.get(ticket)) and not future.done():
            del self._waiting[ticket]
            if isinstance(result, Group):
                future.set_result(result)
            else:
                future.set_exception(result)
