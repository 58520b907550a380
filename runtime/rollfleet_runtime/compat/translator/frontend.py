"""Checks a request, hands it to vLLM's handler for its model and route, and sends the reply to the gateway."""

import asyncio
import codecs
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

import msgspec
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeChatRequest, TokenizeCompletionRequest

from rollfleet.errors import InvalidRequestError, RollfleetError, UnavailableError
from rollfleet.wire.samples import Chat
from rollfleet_runtime.compat.messages import Answer, Event, Model, Route
from rollfleet_runtime.compat.replies import error_body
from rollfleet_runtime.compat.translator.exchange import Exchange, current
from rollfleet_runtime.compat.translator.features import read_features
from rollfleet_runtime.compat.translator.fields import read_request
from rollfleet_runtime.compat.translator.serving import build_handlers
from rollfleet_runtime.engine.prompts import refuse_unsafe

log = logging.getLogger(__name__)

_NEEDS_A_PARSER = "Tool calls need tool_call_parser, such as hermes, in the pool's engineArgs."


class Frontend:
    def __init__(self, state: Any) -> None:
        self._renderer = state.online_renderer
        self._handlers: dict[Route, tuple[Any, Any]] = {
            "completions": (CompletionRequest, state.openai_serving_completion.create_completion),
            "chat": (ChatCompletionRequest, state.openai_serving_chat.create_chat_completion),
            "generate": (GenerateRequest, state.serving_tokens.serve_tokens),
            "render": (ChatCompletionRequest, state.serving_render.render_chat_request),
            "tokenize": (TokenizeCompletionRequest, state.serving_tokenization.create_tokenize),
            "detokenize": (DetokenizeRequest, state.serving_tokenization.create_detokenize),
        }

    async def handle(self, exchange: Exchange) -> Any:
        """A reply model, or a generator of server-sent events."""
        order = exchange.order
        body = msgspec.json.decode(order.body.removeprefix(codecs.BOM_UTF8))
        shape, handler = self._handlers[order.route]
        if order.route == "tokenize" and "messages" in body:
            shape = TokenizeChatRequest
        if "messages" in body and "messages" in shape.model_fields:
            chat = msgspec.convert({"messages": body["messages"]}, Chat)
            exchange.media = chat if chat.has_media else None
            refuse_unsafe(Chat(chat.messages, msgspec.convert(body.get("chat_template_kwargs") or {}, dict)))
        request = read_request(order.route, shape, body)
        if shape is ChatCompletionRequest:
            self._prepare_chat(exchange, request)
        style = exchange.logprob_style
        style.spelled = not getattr(request, "return_tokens_as_token_ids", False)
        # An echo joins them to the prompt's, which vLLM writes.
        style.in_columns = order.route == "completions" and not request.echo
        if order.route == "generate":
            style.spelled = request.output_mode != "tokens"
            if request.features:
                exchange.features = read_features(request.features, len(request.token_ids), order.model.source)
        return await handler(request, SimpleNamespace(headers=order.headers, state=SimpleNamespace()))

    def _prepare_chat(self, exchange: Exchange, request: Any) -> None:
        if request.tool_choice not in (None, "none") and self._renderer.parser is None:
            raise InvalidRequestError(_NEEDS_A_PARSER)
        if exchange.media is None or exchange.order.route == "render":
            return
        if request.truncate_prompt_tokens or request.add_special_tokens:
            raise InvalidRequestError("truncate_prompt_tokens and add_special_tokens are not supported with images.")
        tools = {"tools": [tool.model_dump() for tool in request.tools]} if request.tools else {}
        exchange.media = Chat(exchange.media.messages, tools | self._renderer.effective_chat_template_kwargs(request))


class Frontends:
    def __init__(self) -> None:
        self._built: dict[Model, Frontend] = {}
        self._building = asyncio.Lock()

    async def answer(self, exchange: Exchange) -> None:
        current.set(exchange)
        number = exchange.order.number
        try:
            reply = await (await self._frontend(exchange.order.model)).handle(exchange)
            if isinstance(reply, AsyncGenerator):
                async with aclosing(reply) as events:
                    async for event in events:
                        exchange.send(Event(number, event.encode()))
                status, body = 200, b""
            else:
                status, body = _encoded(reply)
        except Exception as error:
            status, body = _refusal(error)
        exchange.send(Answer(number, status, body))

    async def _frontend(self, model: Model) -> Frontend:
        if model not in self._built:
            async with self._building:
                try:
                    self._built[model] = self._built.get(model) or Frontend(await build_handlers(model))
                except OSError as error:
                    raise UnavailableError(f"Cannot read the files of {model.source}: {error}") from error
                except Exception as error:
                    raise InvalidRequestError(f"Cannot serve {model.source} with its engineArgs: {error}") from error
        return self._built[model]


def _encoded(reply: Any) -> tuple[int, bytes]:
    # vLLM 0.36 writes some replies as JSON itself.
    if parts := getattr(reply, "parts", None):
        return 200, b"".join(parts)
    return reply.error.code if isinstance(reply, ErrorResponse) else 200, reply.model_dump_json().encode()


def _refusal(error: Exception) -> tuple[int, bytes]:
    if isinstance(error, ValidationError):
        # pydantic's own message repeats the input, once for each member of a union.
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:4])
        error = InvalidRequestError(f"Bad request. {'; '.join(problems)}")
    elif isinstance(error, msgspec.DecodeError | RecursionError):
        error = InvalidRequestError(f"Bad body: {error}")
    if isinstance(error, RollfleetError):
        return error.status, error_body(error)
    status, body = _encoded(create_error_response(error))
    if status >= 500:
        log.error("A request failed", exc_info=error)
    return status, body
