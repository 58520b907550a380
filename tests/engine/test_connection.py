import asyncio

from rollfleet_runtime.link.connection import connect, listen
from rollfleet_runtime.link.messages import Broken, Recall
from rollfleet_runtime.link.settings import EngineInfo, ModelLimits


async def echo(gateway):
    async for orders in gateway.frames():
        gateway.send(Broken(str([order.tickets for order in orders])))


async def first_frame(server, secret):
    port = server.sockets[0].getsockname()[1]
    link = await connect(
        EngineInfo(address="127.0.0.1", port=port, secret=secret, pid=0, max_num_seqs=1, limits=ModelLimits(1, 1))
    )
    link.send(Recall([1]))
    link.send(Recall([2]))
    frame = await anext(link.frames(), None)
    link.close()
    return frame


async def test_eight_engines_on_one_host_each_get_a_port_and_answer_only_to_their_secret():
    secrets = [bytes([index]) * 32 for index in range(8)]
    servers = await asyncio.gather(*(listen("127.0.0.1", secret, echo) for secret in secrets))
    assert [await first_frame(*pair) for pair in zip(servers, secrets, strict=True)] == [[Broken("[[1], [2]]")]] * 8
    assert await first_frame(servers[0], secrets[1]) is None
    for server in servers:
        server.close()


async def test_an_engine_that_breaks_on_an_order_is_heard():
    async def break_at_once(gateway):
        await anext(gateway.frames())
        gateway.send(Broken("its core has died"))

    server = await listen("127.0.0.1", b"secret", break_at_once)
    assert await first_frame(server, b"secret") == [Broken("its core has died")]
    server.close()
