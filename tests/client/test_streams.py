import itertools
import random

import pytest

from rollfleet import AsyncClient, InvalidRequestError, Prompt
from tests.support.simulated_cluster import SimulatedCluster
from tests.support.simulated_engine import check_sample
from tests.support.simulated_gateway import TOKEN, SimulatedGateway


@pytest.fixture
def gateway():
    with SimulatedGateway(cluster=SimulatedCluster(max_num_seqs=32, step_s=0.0005), replicas=2) as gateway:
        yield gateway


@pytest.fixture
def client(gateway):
    with gateway.client() as client:
        yield client


def long_tailed(count):
    rng = random.Random(0)
    return [Prompt([at], sampling={"max_tokens": min(300, int(rng.lognormvariate(2, 1.5)) + 1)}) for at in range(count)]


def test_groups_come_as_they_finish(client):
    prompts = [Prompt([1], sampling={"max_tokens": length}) for length in (400, 1, 200)]
    assert [group.index for group in client.stream(prompts)] == [1, 2, 0]


def test_an_endless_source_is_read_just_enough_to_fill_the_engines(gateway, client):
    source = itertools.count()
    with client.stream(([1] for _ in source), n=2, max_tokens=100) as stream:
        next(stream)
        capacity = gateway.fleet.tick("policy").capacity
        assert capacity <= 2 * next(source) <= 2 * capacity + 4
        assert all(len(engine.lane.running) >= 16 for engine in gateway.fleet.serving())
    gateway.wait_until(lambda: not any(process.engine.requests for process in gateway.cluster.running()))


def test_unfinished_groups_carry_into_the_next_step(gateway, client):
    prompts = [Prompt([at], sampling={"max_tokens": length}) for at, length in enumerate([1, 1000, 5, 1000])]
    with client.stream(prompts) as stream:
        assert [group.index for group in stream.take(2)] == [0, 2]
        gateway.publish()
        carried = stream.take(5)
    assert sorted(group.index for group in carried) == [1, 3]
    for group in carried:
        check_sample([group.index], group.samples[0], 1000)
        assert set(group.samples[0].versions) == {0, 1}
    assert gateway.tokens == 2006


@pytest.mark.parametrize("max_staleness", [0, 1, 3])
@pytest.mark.parametrize("style", ["take", "stated", "learnt"])
def test_staleness_is_met_with_no_work_thrown_away(gateway, client, max_staleness, style):
    prompts, version, staleness, seen = long_tailed(80), 0, [], []
    pace = {"groups_per_version": 8} if style == "stated" else {}
    with client.stream(prompts, n=2, max_staleness=max_staleness, **pace) as stream:
        while step := stream.take(8) if style == "take" else list(itertools.islice(stream, 8)):
            staleness += [version - group.oldest_version for group in step]
            seen += [group.index for group in step]
            version = gateway.publish(client)
    assert sorted(seen) == list(range(80))
    assert max(staleness) == max_staleness
    assert gateway.tokens == 2 * sum(prompt.sampling["max_tokens"] for prompt in prompts)


def test_staleness_holds_even_when_the_trainer_breaks_its_pace(gateway, client):
    with client.stream(long_tailed(24), max_staleness=1) as stream:
        seen = stream.take(8)
        for _ in range(3):
            version = gateway.publish(client)
        rest = stream.take(100)
    assert sorted(group.index for group in seen + rest) == list(range(24))
    assert min(group.oldest_version for group in rest) >= version - 1
    assert stream.resampled > 0


def test_a_stream_goes_on_after_a_bad_prompt(client):
    with client.stream([[1], [5000], [], [2]], max_tokens=1) as stream:
        for cause in ("Prompt 2: it is empty", "Prompt 1: token id 5000"):
            with pytest.raises(InvalidRequestError, match=cause):
                stream.take(4)
        assert sorted(group.index for group in stream.take(4)) == [0, 3]


async def test_an_async_stream_reads_an_async_source(gateway):
    async def prompts():
        for at in range(5):
            yield [at]

    async with AsyncClient(gateway.url, token=TOKEN) as client, client.stream(prompts(), max_tokens=2) as stream:
        groups = [*await stream.take(2), *[group async for group in stream]]
    assert sorted(group.prompt_token_ids for group in groups) == [[at] for at in range(5)]
