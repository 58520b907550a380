"""One HTTP request in the translator: the prompts that it sends to the gateway, and the outputs that come back."""

from array import array
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from rollfleet.errors import InvalidRequestError, TooLargeError
from rollfleet.wire.samples import Ask, Chat
from rollfleet.wire.sampling import Sampling
from rollfleet_runtime.compat.messages import Ended, FromChild, Step, Translate, Wanted
from rollfleet_runtime.compat.translator.choice import LogprobStyle
from rollfleet_runtime.compat.translator.outputs import Outputs
from rollfleet_runtime.compat.translator.splicing import Splicer
from rollfleet_runtime.link.messages import Features

MAX_SAMPLES_PER_REQUEST = 65_536


class Exchange:
    def __init__(self, order: Translate, send: Callable[[FromChild], None]) -> None:
        self.order = order
        self.send = send
        self.media: Chat | None = None
        """The chat, if it has images: engines process those themselves."""
        self.features: Features | None = None
        self.logprob_style = LogprobStyle()
        self._outputs: list[Outputs] = []
        self._samples = 0

    @cached_property
    def splicer(self) -> Splicer | None:
        return Splicer(self.order.histories) if self.order.histories and self.media is None else None

    def sample(
        self, prompt: dict[str, Any], params: Any, sampling: Sampling, tokenizer: Any, session: str | None
    ) -> AsyncGenerator[Any]:
        """vLLM's `RequestOutput`s for one prompt."""
        self._samples += sampling.n
        if self._samples > MAX_SAMPLES_PER_REQUEST:
            raise TooLargeError(f"A request can ask for {MAX_SAMPLES_PER_REQUEST} samples, over all its prompts.")
        ids = prompt["prompt_token_ids"]
        if self.order.histories is not None and sampling.n > 1:
            raise InvalidRequestError("A session follows one conversation, so n must be 1. Open one for each sample.")
        if self.splicer:
            ids = self.splicer.from_tokens(tokenizer, ids)
        packed = array("i", ids).tobytes()
        ask = Ask(len(self._outputs), self.media or packed, sampling, session and session[:256])
        self._outputs.append(Outputs(tokenizer, params, ids, prompt.get("prompt"), self.logprob_style))
        self.send(Wanted(self.order.number, ask, packed, self.features))
        return self._outputs[-1].read()

    def absorb(self, news: Step | Ended) -> None:
        self._outputs[news.prompt].put(news)


current: ContextVar[Exchange] = ContextVar("exchange")
