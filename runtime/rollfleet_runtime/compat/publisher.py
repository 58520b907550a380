"""The program that publishes shared folders for the gateway, as any trainer would: it needs torch."""

import asyncio
import os

import msgspec

from rollfleet.errors import RollfleetError
from rollfleet.transport import Transport
from rollfleet.weights.publisher import Publisher
from rollfleet.wire.failure import Failure
from rollfleet_runtime.compat.children import connect_to_gateway
from rollfleet_runtime.compat.messages import Answer, Publish
from rollfleet_runtime.logs import configure_logging


def publish(publisher: Publisher, order: Publish) -> Answer:
    try:
        # The snapshot makes the next checkpoint a delta. On disk, it leaves the gateway's pod small.
        return Answer(order.number, 200, b"%d" % publisher.publish(order.folder, snapshot="disk").result())
    except Exception as error:
        failure = error if isinstance(error, RollfleetError) else RollfleetError(f"{order.folder}: {error!r}")
        return Answer(order.number, failure.status, msgspec.json.encode(Failure.of(failure)))


async def serve(publisher: Publisher) -> None:
    gateway = await connect_to_gateway(Publish)
    async for orders in gateway.frames():
        for order in orders:
            work = asyncio.get_running_loop().run_in_executor(None, publish, publisher, order)
            work.add_done_callback(lambda done: gateway.send(done.result()))
    # The gateway has gone, and an orderly exit would wait for an upload to it.
    os._exit(0)


if __name__ == "__main__":
    configure_logging()
    asyncio.run(serve(Publisher(Transport())))
