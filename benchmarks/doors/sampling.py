"""From prompts to every sample's token ids and logprobs as Python lists, through each door."""

import asyncio
from functools import partial

import aiohttp
import msgspec
import openai
from aiohttp import web
from transformers import AutoConfig

from benchmarks.doors.timing import SIZES, heading, row
from benchmarks.modelless_fleet import LIMITS, TOKEN, in_child, serve
from benchmarks.models import SHAPES
from rollfleet import AsyncClient, Client
from tests.support.models import byte_tokenizer

AS_TRL = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
_CONNECTIONS = 64


def tokenizer_checkpoint(folder):
    """All that the OpenAI routes read of a model."""
    shape = SHAPES["tiny"] | {"vocab_size": LIMITS.vocabulary, "architectures": ["Qwen3ForCausalLM"]}
    AutoConfig.for_model("qwen3", **shape).save_pretrained(folder)
    byte_tokenizer(LIMITS.vocabulary).save_pretrained(folder)
    return folder


def check(size, pairs):
    assert sum(min(len(ids), len(logprobs)) for ids, logprobs in pairs) == size.tokens


def read(size, groups):
    check(size, ((sample.token_ids, sample.logprobs) for group in groups for sample in group.samples))


def take(client, size):
    with client.stream(size.prompts, **size.sampling) as stream:
        read(size, [group for groups in iter(partial(stream.take, 32), []) for group in groups])


async def generate_async(client, size):
    read(size, await client.generate(size.prompts, **size.sampling))


async def call_for_each(client, size):
    calls = await asyncio.gather(*(client.generate([prompt], **size.sampling) for prompt in size.prompts))
    read(size, [group for (group,) in calls])


async def post(http, path, body):
    async with http.post(path, data=msgspec.json.encode(body)) as reply:
        return await reply.read()


async def generate_json(http, size):
    reply = msgspec.json.decode(await post(http, "/v1/generate", {"prompts": size.prompts, "sampling": size.sampling}))
    check(size, ((each["token_ids"], each["logprobs"]) for group in reply["groups"] for each in group["samples"]))


def completion(http, size, prompt):
    return post(http, "/v1/completions", {"model": "policy", "prompt": prompt, **size.sampling, **AS_TRL})


async def complete_json(http, size):
    replies = map(msgspec.json.decode, await asyncio.gather(*(completion(http, size, each) for each in size.prompts)))
    choices = [choice for reply in replies for choice in reply["choices"]]
    check(size, ((choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices))


async def complete_openai(api, size):
    turns = asyncio.Semaphore(_CONNECTIONS)

    async def complete(prompt):
        async with turns:
            return await api.completions.create(model="policy", prompt=prompt, **size.sampling, extra_body=AS_TRL)

    choices = [choice for reply in await asyncio.gather(*map(complete, size.prompts)) for choice in reply.choices]
    check(size, ((choice.token_ids, choice.logprobs.token_logprobs) for choice in choices))


async def serve_recorded(report, replies):
    async def answer(request):
        length = msgspec.json.decode(await request.read())["max_tokens"]
        return web.Response(body=replies[length], content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/completions", answer)
    report(await serve(app))
    await asyncio.Future()


async def connect(url):
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    connector = aiohttp.TCPConnector(limit=_CONNECTIONS)
    return aiohttp.ClientSession(url, connector=connector, headers=headers, raise_for_status=True)


def run(url):
    heading("To lists of ids and logprobs")
    with Client(url, TOKEN) as client:
        row("Client.generate", lambda size: read(size, client.generate(size.prompts, **size.sampling)))
        row("Client.stream, take(32)", partial(take, client))
        row("Client.stream, one by one", lambda size: read(size, list(client.stream(size.prompts, **size.sampling))))
    with asyncio.Runner() as loop:

        def async_row(title, work, client):
            row(title, lambda size: loop.run(work(client, size)))

        client = AsyncClient(url, TOKEN)
        async_row("AsyncClient.generate", generate_async, client)
        async_row("AsyncClient.generate, a call for each prompt", call_for_each, client)
        loop.run(client.close())
        http = loop.run(connect(url))
        async_row("POST /v1/generate", generate_json, http)
        async_row("POST /v1/completions", complete_json, http)
        replies = {size.max_tokens: loop.run(completion(http, size, size.prompts[0])) for size in SIZES}
        loop.run(http.close())
        with in_child(serve_recorded, replies) as (_, recorded):
            for title, base in (("The openai client", url), ("Peer: the openai client, on recorded replies", recorded)):
                api = openai.AsyncOpenAI(base_url=f"{base}/v1", api_key=TOKEN, max_retries=0)
                async_row(title, complete_openai, api)
                loop.run(api.close())
