"""Carries one HTTP request to the translator, its prompts to the fleet, and its reply back."""

import asyncio
from contextlib import ExitStack, closing, suppress

import msgspec
from aiohttp import web

from rollfleet.errors import RollfleetError, UnavailableError
from rollfleet.transport import DEFAULT_TIMEOUT_S
from rollfleet.wire.samples import Completion, Finished, Refused, Tokens
from rollfleet_runtime.compat.children import Child
from rollfleet_runtime.compat.messages import Answer, Cancel, Ended, Event, FromChild, Step, Translate, Wanted
from rollfleet_runtime.compat.replies import error_body
from rollfleet_runtime.compat.sessions import Session
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.call import Call

_POLL_S = 0.5
# It covers importing vLLM and downloading a tokenizer.
_TRANSLATOR_PATIENCE_S = 300.0
# A client that takes nothing of its stream for this long has gone.
_STALL_S = 60.0


class Relay:
    def __init__(
        self, fleet: Fleet, pool: str, backlog: Backlog, translator: Child, stream: bool, session: Session | None
    ) -> None:
        self.pool = pool
        self._call = Call(fleet, pool, backlog, self._pass_step if stream else None, self._pass_end)
        self._translator = translator
        self._session = session
        self._number = 0
        self._inbox: list[FromChild | UnavailableError] = []
        self._unfinished: dict[int, Wanted] = {}
        self._submitting: list[asyncio.Task[None]] = []
        self._ended: set[tuple[int, int]] = set()
        self._events: web.StreamResponse | None = None

    async def run(self, request: web.Request, order: Translate) -> web.StreamResponse:
        await self._translator.start()
        with ExitStack() as cleanup:
            order.number = self._number = cleanup.enter_context(self._translator.exchange(self._hear))
            cleanup.callback(self._translator.send, Cancel(order.number))
            cleanup.enter_context(closing(self))
            self._translator.send(order)
            try:
                return await self._serve(request)
            except ConnectionError, TimeoutError:
                if request.transport:
                    request.transport.abort()
                return web.Response(status=UnavailableError.status) if self._events is None else self._events
            except RollfleetError as error:
                if self._events is None:
                    raise
                with suppress(ConnectionError, TimeoutError):
                    await self._write(request, b"data: " + error_body(error) + b"\n\ndata: [DONE]\n\n")
                return self._events

    def abort(self) -> None:
        """End each sample with the tokens that it has, as vLLM does."""
        known = self._call.so_far()
        self.close()
        for prompt, wanted in self._unfinished.items():
            for sample in range(wanted.ask.sampling.n if wanted.ask.sampling else 1):
                if (prompt, sample) not in self._ended:
                    completion = Completion(known.get((prompt, sample)) or Tokens(), "length")
                    self._pass_end(prompt, sample, msgspec.Raw(msgspec.msgpack.encode(completion)), aborted=True)
        self._unfinished.clear()

    def close(self) -> None:
        for task in self._submitting:
            task.cancel()
        self._call.close()

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        loop = asyncio.get_running_loop()
        last_news = loop.time()
        while True:
            if not self._inbox:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_S):
                        await self._call.has_replies.wait()
            if request.transport is None or request.transport.is_closing():
                raise ConnectionResetError
            progressed = self._take_replies() or bool(self._inbox)
            if (response := await self._take_messages(request)) is not None:
                return response
            if progressed:
                last_news = loop.time()
            elif not self._unfinished:
                if loop.time() - last_news > _TRANSLATOR_PATIENCE_S:
                    self._translator.stop()
            elif (problem := self._call.tick().problem) is None:
                last_news = loop.time()
            elif loop.time() - last_news > DEFAULT_TIMEOUT_S:
                raise UnavailableError(f"Nothing could be sampled for {DEFAULT_TIMEOUT_S:g} s: {problem}")

    def _take_replies(self) -> bool:
        with self._call.delivering() as replies:
            for reply in replies:
                if isinstance(reply, Refused):
                    raise reply.failure.error(f"Prompt {reply.index}: ")
                if isinstance(reply, Finished):
                    del self._unfinished[reply.index]
            return bool(replies)

    async def _take_messages(self, request: web.Request) -> web.StreamResponse | None:
        messages, self._inbox = self._inbox, []
        if wanted := [message for message in messages if isinstance(message, Wanted)]:
            self._unfinished |= {each.ask.index: each for each in wanted}
            asks, rendered = [each.ask for each in wanted], [each.prompt_ids for each in wanted]
            # A request with features has one prompt.
            self._submitting.append(asyncio.create_task(self._call.submit(asks, rendered, wanted[0].features)))
        if events := b"".join(message.data for message in messages if isinstance(message, Event)):
            await self._write(request, events)
        for message in messages:
            if isinstance(message, UnavailableError):
                raise message
            if isinstance(message, Answer):
                whole = web.Response(body=message.body, status=message.status, content_type="application/json")
                return whole if self._events is None else self._events
        return None

    async def _write(self, request: web.Request, events: bytes) -> None:
        if self._events is None:
            self._events = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
            await self._events.prepare(request)
        async with asyncio.timeout(_STALL_S):
            await self._events.write(events)

    def _hear(self, message: FromChild | UnavailableError) -> None:
        self._inbox.append(message)
        self._call.has_replies.set()

    def _pass_step(self, prompt: int, sample: int, tokens: Tokens) -> None:
        self._translator.send(Step(self._number, prompt, sample, tokens))

    def _pass_end(self, prompt: int, sample: int, completion: msgspec.Raw, aborted: bool = False) -> None:
        self._ended.add((prompt, sample))
        # A turn is recorded before the agent hears of it, so a finished agent's trajectory is whole.
        if self._session is not None:
            done = msgspec.msgpack.decode(completion, type=Completion)
            reason = "abort" if aborted else done.finish_reason
            self._session.record(self._unfinished[prompt].prompt_ids, done.tokens, reason)
        self._translator.send(Ended(self._number, prompt, sample, completion, aborted))
