"""`POST /v1/generate`: sampling in plain JSON, for clients other than ours."""

import asyncio
from contextlib import ExitStack, closing, suppress
from typing import Annotated, Any

import msgspec
from aiohttp import web

from rollfleet.errors import UnavailableError
from rollfleet.manifest import POLICY
from rollfleet.prompts import AskMaker, Prompt
from rollfleet.results import Group, read_group
from rollfleet.transport import DEFAULT_TIMEOUT_S
from rollfleet.wire.limits import MAX_PROMPTS_PER_CALL
from rollfleet.wire.samples import Ask, Finished, Refused
from rollfleet_runtime.fleet.fleet import Fleet
from rollfleet_runtime.gateway.backlog import Backlog
from rollfleet_runtime.gateway.bodies import json_reply, read_json
from rollfleet_runtime.gateway.call import Call

_POLL_S = 0.25
_PER_TURN = 256

# A prompt's arguments are laid over the call's before they are checked as a `Sampling`.
_Arguments = Annotated[dict[str, Any], msgspec.Meta(extra_json_schema={"$ref": "#/components/schemas/Sampling"})]


class GeneratePrompt(msgspec.Struct, forbid_unknown_fields=True):
    content: str | list[Any]
    metadata: Any = None
    session: str | None = None
    sampling: _Arguments = {}
    chat_template_kwargs: dict[str, Any] = {}


class Generate(msgspec.Struct, forbid_unknown_fields=True):
    prompts: Annotated[list[str | list[Any] | GeneratePrompt], msgspec.Meta(max_length=MAX_PROMPTS_PER_CALL)]
    sampling: _Arguments = {}
    pool: str = POLICY


async def generate(fleet: Fleet, backlog: Backlog, request: web.Request) -> web.Response:
    if backlog.full:
        raise UnavailableError("The gateway's queue is full. Send this again later.")
    body = await read_json(request, Generate)
    maker = AskMaker(body.sampling)
    made: list[tuple[Ask, Any]] = []
    for index, given in enumerate(body.prompts):
        prompt = Prompt(**msgspec.structs.asdict(given)) if isinstance(given, GeneratePrompt) else given
        made.append(maker.make(index, prompt))
        if index % _PER_TURN == 0:
            await asyncio.sleep(0)
    with closing(Call(fleet, body.pool, backlog)) as call, ExitStack() as cleanup:
        cleanup.callback(asyncio.create_task(call.submit([ask for ask, _ in made])).cancel)
        groups = await _collect(request, call, made)
    return json_reply({"groups": [groups[index] for index in range(len(made))]})


async def _collect(request: web.Request, call: Call, made: list[tuple[Ask, Any]]) -> dict[int, msgspec.Raw]:
    loop = asyncio.get_running_loop()
    groups: dict[int, msgspec.Raw] = {}
    deadline = loop.time() + DEFAULT_TIMEOUT_S
    while len(groups) < len(made):
        with suppress(TimeoutError):
            await asyncio.wait_for(call.has_replies.wait(), _POLL_S)
        if request.transport is None or request.transport.is_closing():
            raise UnavailableError("The client has gone.")
        with call.delivering() as replies:
            for reply in replies:
                if isinstance(reply, Refused):
                    raise reply.failure.error(f"Prompt {reply.index}: ")
                if isinstance(reply, Finished):
                    groups[reply.index] = _as_json(_read(reply, *made[reply.index]))
        if replies or (problem := call.tick().problem) is None:
            deadline = loop.time() + DEFAULT_TIMEOUT_S
        elif loop.time() > deadline:
            raise UnavailableError(f"Nothing could be sampled for {DEFAULT_TIMEOUT_S:g} s: {problem}")
    return groups


def _read(reply: Finished, ask: Ask, metadata: Any) -> Group:
    return read_group(reply, ask.content if isinstance(ask.content, bytes) else reply.prompt_ids or b"", metadata)


def _as_json(group: Group) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(group, enc_hook=lambda array: array.tolist()))
