"""The client against the real gateway routes."""

import asyncio
import copy
import dataclasses
import gc
import inspect
import multiprocessing
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import msgspec
import numpy as np
import psutil
import pytest
import torch

import rollfleet
from rollfleet import (
    AsyncClient,
    AuthenticationError,
    Client,
    InvalidRequestError,
    Prompt,
    SampleError,
    UnavailableError,
)
from rollfleet.results import read_group
from rollfleet.wire.samples import Completion, Finished, Tokens
from rollfleet_runtime.gateway.backlog import Backlog
from tests.support.simulated_engine import NOT_A_NUMBER, check_sample
from tests.support.simulated_gateway import TOKEN, SimulatedGateway


@pytest.fixture
def gateway():
    with SimulatedGateway(replicas=2) as gateway:
        yield gateway


@pytest.fixture
def client(gateway):
    with gateway.client() as client:
        yield client


def test_the_public_surface():
    errors = {"Rollfleet", "Authentication", "InvalidRequest", "Manifest", "Sample", "Store", "Unavailable", "Weights"}
    others = {
        "Client",
        "AsyncClient",
        "Stream",
        "AsyncStream",
        "Prompt",
        "Sample",
        "Group",
        "Groups",
        "Batch",
        "FleetStatus",
        "Session",
        "Trajectory",
    }
    assert set(rollfleet.__all__) == {f"{name}Error" for name in errors} | others
    assert all(issubclass(getattr(rollfleet, f"{name}Error"), rollfleet.RollfleetError) for name in errors)
    assert {name for name in dir(Client) if name[0] != "_"} == {name for name in dir(AsyncClient) if name[0] != "_"}


def test_public_signatures_can_be_inspected_though_torch_is_imported_late():
    classes = [getattr(rollfleet, name) for name in rollfleet.__all__]
    methods = [method for each in classes for _, method in inspect.getmembers(each, inspect.isfunction)]
    signatures = [str(inspect.signature(method)) for method in methods]
    assert any("torch" in signature for signature in signatures)


@pytest.mark.parametrize(
    ("code", "heavy"),
    [("from rollfleet import *", "torch ray vllm"), ("import rollfleet_runtime.gateway.__main__", "torch vllm")],
)
def test_importing_loads_nothing_heavy(code, heavy):
    check = f"{code}; import sys; print(*set({heavy.split()}) & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout.strip() == ""
    )


def test_groups_come_back_in_the_order_of_their_prompts(client):
    lengths = [30, 1, 12] * 100
    groups = client.generate(
        [Prompt([at], sampling={"max_tokens": n}, metadata=at) for at, n in enumerate(lengths)], n=2
    )
    assert [group.metadata for group in groups] == list(range(300))
    for at, group in enumerate(groups):
        for sample in group.samples:
            check_sample([at], sample, lengths[at])
    assert client.generate([]) == []


def test_arrays_and_tensors_serve_as_ids_and_arguments(client):
    prompts = [np.array([1, 2]), torch.tensor([1, 2]), (1, 2), [np.int64(1), np.int32(2)]]
    groups = client.generate(
        prompts, max_tokens=np.int64(3), temperature=np.float32(0.5), logit_bias={5: 1}, top_k=None
    )
    assert [group.prompt_token_ids for group in groups] == [[1, 2]] * 4


@pytest.mark.parametrize(
    ("prompts", "sampling", "cause"),
    [
        ("hello", {}, "list of prompts"),
        (None, {}, "list of prompts, even for one prompt, not NoneType"),
        ([1, 2, 3], {}, "Prompt 0: expected token ids, a string or chat messages, not int"),
        ([{"role": "user", "content": "hi"}], {}, "Prompt 0: expected token ids"),
        ([[1], [1.5]], {}, "Prompt 1: token ids must be a flat list of integers"),
        ([[1], [[1], 2]], {}, "Prompt 1: token ids must be a flat list of integers"),
        ([np.array([[1, 2]])], {}, "Prompt 0: token ids must be a flat list of integers"),
        ([torch.tensor([True, False])], {}, "Prompt 0: it holds booleans"),
        ([[1, -100]], {}, "Prompt 0: token id -100 is outside the vocabulary"),
        ([[1], ""], {}, "Prompt 1: it is empty"),
        ([[2**40]], {}, "outside the vocabulary"),
        ([[1000]], {}, "Prompt 0: token id 1000 is outside the vocabulary of 1000"),
        (["\ud800"], {}, "Prompt 0"),
        ([[1]], {"max_new_tokens": 5}, "unknown field `max_new_tokens`. Did you mean `max_tokens`"),
        ([[1]], {"pool": None}, "pool must be the name of a pool"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"n": 0}, r"\$\.n"),
        ([[1]], {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ([[1]], {"pool": "judge"}, "There is no pool 'judge'. The pools are: policy"),
    ],
)
def test_bad_input_names_its_cause(client, prompts, sampling, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        client.generate(prompts, **sampling)


def test_a_failed_prompt_cancels_the_rest_of_its_call(gateway, client):
    with pytest.raises(SampleError, match="Prompt 1: token 0 of a sample has a logprob of nan"):
        client.generate([[1], [NOT_A_NUMBER]], n=2, max_tokens=90_000)
    gateway.wait_until(lambda: not any(process.engine.requests for process in gateway.cluster.running()))
    assert gateway.backlog.samples == 0


async def test_overlapping_calls_share_sockets_and_get_their_own_groups_through_a_restart(gateway):
    async with AsyncClient(gateway.url, TOKEN) as client:
        calls = [asyncio.create_task(client.generate([[at], [at, 1]], max_tokens=12)) for at in range(200)]
        await asyncio.to_thread(gateway.wait_until, lambda: gateway.tokens > 1000)
        remote = [each.raddr.port for each in psutil.Process().net_connections() if each.raddr]
        await asyncio.to_thread(gateway.restart)
        for at, (first, second) in enumerate(await asyncio.gather(*calls)):
            assert (first.index, second.index) == (0, 1)
            check_sample([at], first.samples[0], 12)
            check_sample([at, 1], second.samples[0], 12)
    assert 0 < remote.count(urlsplit(gateway.url).port) < 20


async def test_a_call_that_fails_or_is_cancelled_stops_its_own_samples_and_no_others(gateway):
    def running():
        return [request.first for process in gateway.cluster.running() for request in process.engine.requests.values()]

    async with AsyncClient(gateway.url, TOKEN) as client:
        kept, cancelled = (asyncio.create_task(client.generate([[at]], max_tokens=90_000)) for at in (1, 2))
        await asyncio.to_thread(gateway.wait_until, lambda: sorted(running()) == [1, 2])
        with pytest.raises(SampleError, match="Prompt 1: "):
            await client.generate([[3], [NOT_A_NUMBER]], max_tokens=90_000)
        cancelled.cancel()
        await asyncio.to_thread(gateway.wait_until, lambda: running() == [1] and gateway.backlog.samples == 1)
        assert not kept.done()
        kept.cancel()
        await asyncio.to_thread(gateway.wait_until, lambda: running() == [] and gateway.backlog.samples == 0)


def test_to_tensors_lines_everything_up_with_the_ids(client):
    groups = client.generate([Prompt([7], sampling={"max_tokens": 1}), [8, 9]], max_tokens=2)
    short, long = (sample.token_ids for sample in groups.samples)
    batch = groups.to_tensors(pad_token_id=99)
    assert batch.input_ids.tolist() == [[7, *short, 99, 99], [8, 9, *long]]
    assert batch.attention_mask.tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert batch.mask.tolist() == [[False, True, False, False], [False, False, True, True]]
    assert batch.logprobs.tolist() == [[0, -1, 0, 0], [0, 0, -1, -1]]
    assert batch.versions.tolist() == [[-1, 0, -1, -1], [-1, -1, 0, 0]]
    assert batch.group_index.tolist() == [0, 1]


def test_to_tensors_follows_changes_to_a_samples_lists(client):
    groups = client.generate([[7], [8], [9]], max_tokens=2)
    changed, replaced, _ = groups.samples
    first = changed.token_ids[0]
    changed.token_ids[1] = 500
    replaced.token_ids, replaced.logprobs, replaced.versions = [3], [-0.5], [4]
    batch = groups[:2].to_tensors()
    assert batch.input_ids.tolist() == [[7, first, 500], [8, 3, 0]]
    assert (batch.logprobs[1].tolist(), batch.versions[1].tolist()) == ([0, -0.5, 0], [-1, 4, -1])
    assert groups[1].oldest_version == 4
    changed.token_ids.append(2)
    with pytest.raises(InvalidRequestError, match=r"Row 0: .* equally long"):
        groups.to_tensors()
    with pytest.raises(InvalidRequestError, match="pad_token_id must be an integer, not None"):
        groups.to_tensors(pad_token_id=None)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda sample: pickle.loads(pickle.dumps(sample)),
        lambda sample: rollfleet.Sample(**dataclasses.asdict(sample)),
    ],
)
def test_an_unread_sample_is_a_whole_dataclass(client, duplicate):
    (sample,) = client.generate([[7]], max_tokens=3).samples
    check_sample([7], same := duplicate(sample), 3)
    assert same == sample


def test_a_sample_has_the_masks_that_its_engine_sent():
    def read(masks):
        tokens = Tokens(*[bytes(8)] * 3, masks=np.array(masks, "<i4").tobytes())
        completion = msgspec.Raw(msgspec.msgpack.encode(Completion(tokens, "length")))
        return read_group(Finished(0, None, [completion]), b"", None).samples[0].sampling_mask

    assert (read([0, 5, -1, 0, -1]), read([])) == ([[0, 5], [0]], None)


def test_the_url_and_token_come_from_the_environment_or_the_url(gateway, monkeypatch):
    with Client(gateway.url.replace("//", f"//user:{TOKEN}@") + "/") as client:
        assert (client.status().ready, client.url) == (True, gateway.url)
    monkeypatch.setenv("ROLLFLEET_URL", gateway.url)
    monkeypatch.setenv("ROLLFLEET_TOKEN", TOKEN + "\n")
    with Client() as client:
        assert client.status().ready


def test_a_wrong_token_fails_at_once(gateway):
    with Client(gateway.url, token="wrong") as client:
        for call in (client.status, lambda: client.generate([[1]])):
            with pytest.raises(AuthenticationError, match="refused the token"):
                call()


def test_waits_end_with_their_cause():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            Client(f"http://127.0.0.1:{closed.getsockname()[1]}", token=TOKEN, timeout=0.3) as client,
            pytest.raises(UnavailableError, match="Cannot reach the fleet"),
        ):
            client.generate([[1]])
    with (
        SimulatedGateway(replicas=0) as gateway,
        gateway.client(timeout=0.5) as client,
        pytest.raises(UnavailableError, match="no ready engine: it is scaled to zero"),
    ):
        client.generate(["text"])


def test_a_gateway_restart_loses_and_doubles_nothing(gateway, client):
    with ThreadPoolExecutor() as threads:
        work = threads.submit(client.generate, [[at] for at in range(100)], n=2, max_tokens=40)
        for tokens in (2000, 4000):
            gateway.wait_until(lambda tokens=tokens: gateway.tokens > tokens)
            gateway.restart()
        groups = work.result()
    assert [group.index for group in groups] == list(range(100))
    for group in groups:
        check_sample([group.index], group.samples[1], 40)
    assert len(gateway.cluster.starts) == 2
    assert gateway.tokens < 1.5 * 100 * 2 * 40


def test_past_the_backlog_limit_work_is_held_back_and_still_done():
    class Watched(Backlog):
        peak = 0

        def add(self, samples, size):
            super().add(samples, size)
            self.peak = max(self.peak, self.samples)

    with SimulatedGateway(Watched(max_samples=20)) as gateway, gateway.client() as client:
        assert len(client.generate([[1]] * 600, n=2, max_tokens=1).samples) == 1200
        assert gateway.backlog.peak == 20


def test_a_closed_client_says_so_even_to_a_call_under_way(gateway, client):
    with ThreadPoolExecutor() as threads:
        work = threads.submit(client.generate, [[1]], max_tokens=90_000)
        gateway.wait_until(lambda: gateway.tokens)
        client.close()
    for call in (work.result, client.status):
        with pytest.raises(InvalidRequestError, match="closed"):
            call()


async def test_closing_an_async_client_fails_its_calls_and_cancels_no_task(gateway):
    async with AsyncClient(gateway.url, TOKEN) as client:
        work = asyncio.create_task(client.generate([[1]], max_tokens=90_000))
        await asyncio.to_thread(gateway.wait_until, lambda: gateway.tokens)
    with pytest.raises(InvalidRequestError, match="closed"):
        await work


def test_a_dropped_client_ends_its_thread_but_not_before_its_streams(gateway):
    before = set(threading.enumerate())
    stream = gateway.client().stream([[1], [2]], max_tokens=1)
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name == "rollfleet")
    gc.collect()
    assert len(list(stream)) == 2
    del stream
    for _ in range(50):
        if thread.is_alive():
            gc.collect()
            thread.join(0.1)
    assert not thread.is_alive()


def test_a_client_that_is_never_closed_exits_quietly(gateway):
    code = f"import rollfleet; fleet = rollfleet.Client({gateway.url!r}, {TOKEN!r}); fleet.status()"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


def test_a_forked_client_says_so_and_leaves_its_parents_alone(client):
    def in_child():
        with pytest.raises(InvalidRequestError, match="before a fork"):
            client.status()
        client.close()

    client.status()
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert client.status().ready


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"url": "localhost:8000"}, "must be http:// or https://"),
        ({"url": 8000}, "URL must be a string, not int"),
        ({"token": b"secret"}, "token must be a string, not bytes"),
        ({"token": "two\nlines"}, "one line"),
        ({"timeout": None}, "timeout must be a positive number"),
        ({"timeout": float("nan")}, "timeout must be a positive number"),
    ],
)
def test_a_bad_setting_is_named(arguments, cause):
    with pytest.raises(rollfleet.RollfleetError, match=cause):
        Client(**{"token": TOKEN, **arguments})


def test_an_openai_base_url_is_met_with_advice(gateway):
    with Client(f"{gateway.url}/v1", TOKEN) as client:
        with pytest.raises(InvalidRequestError, match="with no /v1 at its end"):
            client.generate([[1]])
        with pytest.raises(InvalidRequestError, match=r"GET /v1/v1/status: .* Check the fleet's URL"):
            client.status()
