"""The translator program. It serves the gateway that started it, and ends with that."""

import asyncio
import logging
import os

import uvloop

from rollfleet_runtime.compat.children import connect_to_gateway
from rollfleet_runtime.compat.messages import Cancel, ToTranslator, Translate
from rollfleet_runtime.gateway import tune_garbage_collector
from rollfleet_runtime.imports import lasting_imports
from rollfleet_runtime.logs import configure_logging


async def serve() -> None:
    configure_logging()
    # As they are imported, vLLM and torch warn about the devices that this process lacks.
    logging.disable(logging.WARNING)
    # These print a traceback for each malformed tool call, which a policy in training often makes.
    logging.getLogger("vllm.tool_parsers").setLevel(logging.CRITICAL)
    with lasting_imports():
        from rollfleet_runtime.compat.translator.exchange import Exchange
        from rollfleet_runtime.compat.translator.frontend import Frontends

    tune_garbage_collector()
    gateway = await connect_to_gateway(ToTranslator)
    frontends = Frontends()
    exchanges: dict[int, tuple[Exchange, asyncio.Task[None]]] = {}
    async for orders in gateway.frames():
        for order in orders:
            if isinstance(order, Translate):
                exchange = Exchange(order, gateway.send)
                exchanges[order.number] = exchange, asyncio.create_task(frontends.answer(exchange))
            elif order.number not in exchanges:
                continue  # It was meant for the translator before this one.
            elif isinstance(order, Cancel):
                exchanges.pop(order.number)[1].cancel()
            else:
                exchanges[order.number][0].absorb(order)
    # Threads that are loading a tokenizer would hold up an orderly exit.
    os._exit(0)


if __name__ == "__main__":
    uvloop.run(serve())
