"""What a trainer gets from real engines, checked against its own forward pass."""

import base64
import io
import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
from PIL import Image
from prometheus_client import start_http_server

from rollfleet import AsyncClient, InvalidRequestError, Prompt, SampleError
from rollfleet_operator import metrics as operator_metrics
from tests.manual.running import CLIENT_PAGES, run_examples
from tests.support.architectures import build_model
from tests.support.fleets import engine_processes, running_fleet
from tests.support.models import NAN_TOKEN, byte_tokenizer, reward_checkpoint, tiny_checkpoint, vision_checkpoint
from tests.support.prometheus import alerts, dashboard_queries, prometheus
from tests.support.reference import reference_logits, reference_logprobs

TOLERANCE = 0.06
PROMPT = [5, 80, 300, 17]
MAX_NUM_SEQS = 16


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_checkpoint(folder / "policy")
    # Defaults that would show in every logprob if they were applied.
    defaults = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 2.0, "eos_token_id": 2}
    (folder / "policy/generation_config.json").write_text(json.dumps(defaults))
    return folder, build_model("dense"), reward_checkpoint(folder / "reward"), vision_checkpoint(folder / "judge")


@pytest.fixture(scope="module")
def fleet(models, tmp_path_factory):
    folder = models[0]
    spec = {
        "model": folder / "policy",
        "engineArgs": {"max-model-len": 1024, "max_num_seqs": MAX_NUM_SEQS, "max_num_batched_tokens": 256},
        "sleepMode": True,
        "auxiliary": [{"name": name, "model": folder / name} for name in ("reward", "judge")],
    }
    # What Kubernetes injects when a Service is named vllm.
    with running_fleet(tmp_path_factory.mktemp("fleet"), spec, env={"VLLM_PORT": "tcp://127.0.0.1:8000"}) as running:
        yield running


@pytest.fixture(scope="module", autouse=True)
def monitor(fleet, tmp_path_factory):
    """Started early, as Prometheus takes five seconds to begin. The operator's metrics tell of a stalled fleet."""
    operator_metrics.show_conditions(("team", "test"), [SimpleNamespace(type="Stalled", status="True", reason="Test")])
    server, _ = start_http_server(0, "127.0.0.1")
    with prometheus(tmp_path_factory.mktemp("prometheus"), fleet, server.server_port) as running:
        yield running
    server.shutdown()
    server.server_close()
    operator_metrics.forget(("team", "test"))


@pytest.fixture
def client(fleet):
    with fleet.client() as client:
        yield client


@pytest.fixture
def policy(models):
    return models[1]


def test_logprobs_are_the_models_own_with_no_hidden_default(client, policy):
    (group,) = client.generate([PROMPT], n=4, max_tokens=24, ignore_eos=True)
    assert len({tuple(sample.token_ids) for sample in group.samples}) == 4
    for sample in group.samples:
        assert (sample.finish_reason, sample.versions) == ("length", [0] * 24)
        assert sample.logprobs == pytest.approx(reference_logprobs(policy, PROMPT, sample.token_ids), abs=TOLERANCE)


def test_logprobs_are_of_the_distribution_sampled_from(client, policy):
    (sample,) = client.generate([PROMPT], max_tokens=32, temperature=0.6, top_p=0.8, ignore_eos=True).samples
    probabilities = (reference_logits(policy, PROMPT, sample.token_ids) / 0.6).softmax(-1)
    ordered = probabilities.sort(descending=True).values
    kept = (ordered * (ordered.cumsum(-1) - ordered < 0.8)).sum(-1)
    expected = (probabilities[range(32), sample.token_ids] / kept).log()
    assert kept.log().max() < -2 * TOLERANCE
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_ids_come_back_as_sampled_even_where_the_tokenizer_would_choose_others(client):
    tokenizer = byte_tokenizer()
    pair = tokenizer.convert_tokens_to_ids("ab")
    (group,) = client.generate([[pair, pair]], max_tokens=3, allowed_token_ids=[pair])
    assert (group.prompt_token_ids, group.samples[0].token_ids) == ([pair] * 2, [pair] * 3)
    assert group.samples[0].text == "ababab"
    assert tokenizer.encode("ababab") != [pair] * 3


def test_text_and_chat_are_rendered_and_metadata_comes_back(client):
    tokenizer, chat, mine = byte_tokenizer(), [{"role": "user", "content": "héllo {{ 1 + 1 }}"}], object()
    text, turns = client.generate(["héllo", Prompt(chat, metadata=mine, sampling={"n": 2})], max_tokens=2)
    assert text.prompt_token_ids == tokenizer.encode("héllo")
    assert tokenizer.decode(turns.prompt_token_ids) == "<s>user: héllo {{ 1 + 1 }}</s><s>assistant:"
    assert (turns.metadata, len(turns.samples), len(text.samples)) == (mine, 2, 1)


def test_the_end_of_sequence_token_ends_a_sample_and_is_kept(client):
    (sample,) = client.generate([PROMPT], min_tokens=3, logit_bias={2: 100}).samples
    assert (sample.finish_reason, sample.token_ids[3:], len(sample.logprobs)) == ("stop", [2], 4)


def test_a_sample_ends_where_the_model_does(client):
    (sample,) = client.generate([[7] * 1020], max_tokens=100, ignore_eos=True).samples
    assert (sample.finish_reason, len(sample.token_ids)) == ("length", 4)


def test_a_seed_gives_the_same_draws_however_many_steps_the_prefill_takes(client):
    seeded = {"seed": 3, "temperature": 2, "allowed_token_ids": [10, 11], "max_tokens": 16}
    in_four_steps, from_the_cache = (client.generate([[9] * 900], **seeded).samples[0] for _ in range(2))
    assert in_four_steps.token_ids == from_the_cache.token_ids


def test_top_logprobs(client, policy):
    wide, narrow = client.generate([Prompt(PROMPT, sampling={"logprobs": k}) for k in (5, 2)], max_tokens=6).samples
    assert {len(top) for top in narrow.top_logprobs} == {2}
    for top, expected in zip(
        wide.top_logprobs, reference_logits(policy, PROMPT, wide.token_ids).log_softmax(-1), strict=True
    ):
        assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=TOLERANCE)
        assert list(top.values()) == pytest.approx(expected.topk(5).values.tolist(), abs=TOLERANCE)


def test_structured_output(client):
    groups = client.generate([PROMPT], n=4, max_tokens=40, structured_outputs={"regex": r"[0-9]{3}-(yes|no)"})
    assert all(re.fullmatch(r"[0-9]{3}-(yes|no)", sample.text) for sample in groups.samples)


def test_a_group_larger_than_the_engines_batch(client):
    (group,) = client.generate([PROMPT], n=5 * MAX_NUM_SEQS, max_tokens=4, ignore_eos=True)
    assert [len(sample.token_ids) for sample in group.samples] == [4] * 5 * MAX_NUM_SEQS


def test_a_teacher_gives_prompt_logprobs_even_for_a_cached_prompt(client, models):
    ids = list(range(20, 320))
    expected = reference_logprobs(models[3], ids[:1], ids[1:])
    for _ in range(2):
        (sample,) = client.generate([ids], pool="judge", max_tokens=1, prompt_logprobs=2, temperature=0.5).samples
        assert sample.prompt_logprobs[0] is None
        assert sample.prompt_logprobs[1:] == pytest.approx(expected, abs=TOLERANCE)
        assert [len(top) for top in sample.prompt_top_logprobs[1:]] == [2] * 299


def test_a_reward_model_gives_scores(client, models):
    prompts = [PROMPT, [9, 8, 7]]
    for ids, scores in zip(prompts, client.score(prompts, pool="reward"), strict=True):
        assert scores == pytest.approx(models[2](torch.tensor([ids])).logits[0].tolist(), abs=TOLERANCE)


def test_an_image_is_seen(client, models):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(models[0] / "judge")
    for colour in ("red", "blue"):
        image, file = Image.new("RGB", (32, 32), colour), io.BytesIO()
        image.save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
        (group,) = client.generate(
            [[{"role": "user", "content": parts}]],
            pool="judge",
            n=2,
            max_tokens=8,
            allowed_token_ids=list(range(3, 500)),
        )
        pixels = processor.image_processor(image, return_tensors="pt")["pixel_values"]
        for sample in group.samples:
            logits = reference_logits(models[3], group.prompt_token_ids, sample.token_ids, pixel_values=pixels)
            expected = logits[:, 3:500].log_softmax(-1)[range(8), [token - 3 for token in sample.token_ids]]
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_a_nan_logprob_is_an_error(client):
    with pytest.raises(SampleError, match=r"Prompt 1: .*logprob of nan"):
        client.generate([PROMPT, [NAN_TOKEN]], pool="judge", max_tokens=1)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([7] * 1024, {}, "too long"),
        ("x" * 2000, {}, "1024"),
        ([], {}, "empty"),
        ([3, 512], {}, "token id 512 is outside the vocabulary"),
        ([3, -1], {}, "token id -1 is outside the vocabulary"),
        (PROMPT, {"stop_token_ids": [9999], "min_tokens": 1}, "token id 9999"),
        (PROMPT, {"logit_bias": {9999: 1}}, "9999"),
        (PROMPT, {"logprobs": 500}, "logprobs"),
        (PROMPT, {"structured_outputs": {"regex": "(("}}, ""),
        (PROMPT, {"routed_experts": True}, "enable_return_routed_experts"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a.png"}}]}],
            {},
            "data: URL",
        ),
    ],
)
def test_a_bad_prompt_is_named_and_kills_no_engine(client, prompt, options, cause):
    with pytest.raises(InvalidRequestError, match=f"Prompt 1: .*{cause}"):
        client.generate([PROMPT, Prompt(prompt, sampling=options)], max_tokens=2)
    assert len(client.generate([PROMPT], max_tokens=2)) == 1
    assert {engine.restarts for engine in client.status().engines} == {0}


def test_a_pool_refuses_work_of_the_wrong_kind(client):
    with pytest.raises(InvalidRequestError, match="gives no scores"):
        client.score([PROMPT], pool="policy")
    with pytest.raises(InvalidRequestError, match="does not support generation"):
        client.generate([PROMPT], pool="reward")


def test_control_answers_past_thousands_of_waiting_samples_which_stop_with_their_client(fleet, client, policy):
    with ThreadPoolExecutor() as threads, fleet.client() as leaving:
        work = threads.submit(leaving.generate, [PROMPT] * 1000, n=8, max_tokens=1000, ignore_eos=True)
        fleet.wait_until(lambda status: status.pools[0].waiting > 7000)
        version = client.publish(policy)
        status = client.status()
        assert (status.version, status.engines[0].version) == (version, version)
        assert status.pools[0].waiting > 7000
    assert work.exception() is not None
    status = fleet.wait_until(lambda status: not status.pools[0].waiting and not status.engines[0].samples, 30)
    _, core, _ = engine_processes(status.engines[0].pid)
    time.sleep(0.5)
    assert core.cpu_percent(interval=1) < 20


async def test_the_async_client(fleet):
    async with AsyncClient(fleet.url, token=fleet.token) as client:
        (group,) = await client.generate(["a"], n=2, max_tokens=3, ignore_eos=True)
        streamed = [group.index async for group in client.stream([PROMPT] * 3, max_tokens=2)]
    assert [len(sample.token_ids) for sample in group.samples] == [3, 3]
    assert sorted(streamed) == [0, 1, 2]


def test_the_status_command(fleet):
    printed = fleet.command("status", check=True).stdout
    assert re.search(r"policy-0 +ready", printed)
    assert "judge: 1 of 1 ready" in printed


def test_the_dashboard_and_the_alerts_read_what_the_fleet_did(fleet, client, policy, monitor):
    def rise(selector):
        return f"sum({selector} - {selector} @ {began:.3f})"

    monitor.wait_for("count(count_over_time(up[1m]) > 5) == 2 and sum(rate(rollfleet_finished_samples_total[3s])) == 0")
    began = time.time()
    prompt, tokens = list(range(3, 403)), 'rollfleet_generated_tokens_total{engine="policy-0"}'
    groups, enough = [], threading.Event()

    def keep_busy():
        while not enough.is_set():
            groups.extend(client.generate([prompt], n=MAX_NUM_SEQS, max_tokens=300, ignore_eos=True))

    with ThreadPoolExecutor() as threads:
        work = threads.submit(keep_busy)
        try:
            engine = fleet.wait_until(lambda status: status.engines[0].kv_cache_usage, timeout=60).engines[0]
            version = client.publish(policy)
        finally:
            enough.set()
    work.result()
    samples = len(groups) * MAX_NUM_SEQS
    crossed = sum(len({each for sample in group.samples for each in sample.versions}) - 1 for group in groups)
    operator_metrics.RECONCILE_SECONDS.observe(0.1)
    assert 0 < engine.kv_cache_usage < 1
    monitor.wait_for(f"{rise(tokens)} == {samples * 300} and {rise('rollfleet_update_pause_seconds_count')} == 1")
    assert monitor.values(rise("rollfleet_finished_samples_total")) == [samples]
    assert monitor.values(rise("rollfleet_prompt_tokens_total")) == [samples * 400]
    assert 0 < monitor.values(rise("rollfleet_cached_prompt_tokens_total"))[0] <= (samples - 1) * 400
    # A group can also end between a version's record and the engine's switch to it.
    assert monitor.values(rise("rollfleet_group_staleness_versions_sum")) in ([crossed], [1])
    assert monitor.values(rise("rollfleet_group_staleness_versions_count")) == [len(groups)]
    assert monitor.values("rollfleet_version") == [version]

    for query in dashboard_queries().values():
        monitor.wait_for(query, timeout=5)
    for name, query in alerts().items():
        # With `bool`, a comparison that is false gives 0 where it would give nothing, as a misspelt name does.
        assert monitor.values(re.sub(" (==|>) ", r" \1 bool ", query)), name
    rules = [rule for group in monitor.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(alerts(), "ok")
    assert {name for name, query in alerts().items() if monitor.values(query)} - {"RollfleetGroupsFailing"} == {
        "RollfleetFleetStalled",
        "RollfleetOperatorDown",
    }


def test_an_idle_engine_gives_no_profile(fleet, tmp_path):
    refused = fleet.command("profile", "judge-0", "--seconds=1", "--output", tmp_path)
    assert (refused.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "idle for 1 s" in refused.stderr


def test_it_listens_on_loopback_only(fleet):
    processes = psutil.Process(fleet.process.pid).children(recursive=True)
    sockets = [socket for process in processes if process.is_running() for socket in process.net_connections()]
    addresses = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in addresses} <= {"127.0.0.1", "::1"}


# These publish, so they come after the tests that expect version 0.
@pytest.mark.parametrize("page", CLIENT_PAGES)
def test_the_manuals_examples_run(fleet, page, tmp_path, monkeypatch):
    names = run_examples(page, fleet, tmp_path, monkeypatch)
    if page == "docs/client.md":
        assert 0 < names["ratios"].log().abs().max() < TOLERANCE


def test_killing_rollfleet_up_leaves_nothing(fleet):
    assert fleet.stop_with(signal.SIGKILL) == (-signal.SIGKILL, [])
