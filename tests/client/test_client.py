"""The client against the real gateway routes."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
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
        ([1, 2, 3], {}, "Prompt 0: expected token ids, a string or chat messages, not int"),
        ([{"role": "user", "content": "hi"}], {}, "Prompt 0: expected token ids"),
        ([[1], [1.5]], {}, "Prompt 1: token ids must be a flat list of integers"),
        ([[1], [[1], 2]], {}, "Prompt 1: token ids must be a flat list of integers"),
        ([[1], ""], {}, "Prompt 1: it is empty"),
        ([[2**40]], {}, "outside the vocabulary"),
        ([[1000]], {}, "Prompt 0: token id 1000 is outside the vocabulary of 1000"),
        (["\ud800"], {}, "Prompt 0"),
        ([[1]], {"max_new_tokens": 5}, "unknown field `max_new_tokens`"),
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
            with pytest.raises(AuthenticationError):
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


def test_a_closed_client_says_so(client):
    client.close()
    with pytest.raises(InvalidRequestError, match="closed"):
        client.status()
