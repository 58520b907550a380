"""vLLM's RL protocol on a real fleet: information, pauses, caches, and weights from folders."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peft
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compat.samples import PROMPT, TOLERANCE, assert_serves, busy_engine, complete, refusal
from tests.support.architectures import build_model, perturb
from tests.support.reference import reference_logprobs

KEEP = {"mode": "keep", "clear_cache": "false"}


@pytest.fixture
def background():
    threads = ThreadPoolExecutor()
    yield threads
    threads.shutdown(wait=False)


def save_adapter(folder, seed, rank=8):
    model = peft.get_peft_model(build_model("dense"), peft.LoraConfig(r=rank, target_modules=["q_proj", "down_proj"]))
    perturb(model, seed, scale=0.1).save_pretrained(folder)
    return model.eval()


def load(http, name, folder, **more):
    return http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder), **more})


def program(fleet, role):
    return next(child for child in fleet.gateway().children() if f"rollfleet_runtime.compat.{role}" in child.cmdline())


def test_what_trl_reads_about_a_server(http):
    assert http.get("/health").status_code == 200
    assert http.get("/inference/v1/generate").status_code == 405
    assert http.get("/get_world_size").json() == {"world_size": 1}
    config = http.get("/server_info", params={"config_format": "json"}).json()["vllm_config"]
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert config["model_config"]["dtype"] == "torch.bfloat16"
    assert (config["lora_config"]["max_lora_rank"], config["parallel_config"]["data_parallel_size"]) == (8, 1)


def test_a_checkpoint_published_during_a_pause_takes_over_where_samples_stopped(http, fleet, models, background):
    trained = perturb(build_model("dense"), seed=1)
    trained.bfloat16().save_pretrained(folder := models.folder / "shared/step-1")
    before = fleet.status().version
    body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 300, "ignore_eos": True, "logprobs": 0, "seed": 1}}
    with http.stream("POST", "/inference/v1/generate", json=body | {"stream": True}) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        assert http.post("/pause", params=KEEP).json() == {"status": "paused"}
        late = background.submit(complete, http)
        assert http.post("/update_weights", json={"weight_dir": str(folder)}).json()["version"] == before + 1
        time.sleep(1)
        assert http.get("/is_paused").json() == {"is_paused": True}
        gauges = {each.name: each.samples for each in text_string_to_metric_families(http.get("/metrics").text)}
        assert http.post("/resume").json() == {"status": "resumed"}
        choices = [json.loads(line[6:])["choices"][0] for line in (first, *lines) if line.startswith("data: {")]

    assert [sum(each.value for each in gauges[f"vllm:num_requests_{n}"]) for n in ("running", "waiting")] == [1, 1]
    assert all(int(each.labels["kv_cache_size_tokens"]) >= 2048 for each in gauges["vllm:cache_config_info"])
    assert all(0 <= each.value < 0.1 for each in gauges["vllm:kv_cache_usage_perc"])
    tokens = [token for choice in choices for token in choice["logprobs"]["content"]]
    ids, spans = [token["token_id"] for token in tokens], choices[-1]["weight_versions"]
    assert [(span["version"], span["end"] == 300) for span in spans] == [(str(before), False), (str(before + 1), True)]
    for span, model in zip(spans, (models.policy, trained.float()), strict=True):
        part = slice(span["start"], span["end"])
        expected = reference_logprobs(model, PROMPT, ids)[part]
        assert [token["logprob"] for token in tokens[part]] == pytest.approx(expected, abs=TOLERANCE)
    expected = reference_logprobs(trained, PROMPT, late.result()["token_ids"])
    assert late.result()["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)


def test_a_pause_aborts_by_default_and_returns_the_tokens_so_far(http, fleet, models, background):
    sampling = background.submit(complete, http, max_tokens=2000)
    busy_engine(fleet)
    time.sleep(1.5)
    assert http.post("/pause").status_code == 200
    choice = sampling.result(10)
    assert choice["finish_reason"] == "abort" and 0 < len(choice["token_ids"]) < 2000
    expected = reference_logprobs(models.policy, PROMPT, choice["token_ids"])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)


def test_a_pause_can_wait_for_running_samples(http, fleet, background):
    sampling = background.submit(complete, http, max_tokens=150)
    busy_engine(fleet)
    assert http.post("/pause", params={"mode": "wait"}).status_code == 200
    assert len(sampling.result(5)["token_ids"]) == 150


def test_caches_are_reset(http, fleet, models, background):
    assert http.post("/reset_prefix_cache").json() == {"success": True}
    sampling = background.submit(complete, http, max_tokens=200)
    busy_engine(fleet)
    time.sleep(0.1)
    assert http.post("/reset_prefix_cache").json() == {"success": False}, "vLLM keeps a cache that is in use"
    assert http.post("/reset_prefix_cache", params={"reset_running_requests": True}).json() == {"success": True}
    assert len(sampling.result()["token_ids"]) == 200
    assert [http.post(f"/reset_{cache}_cache").status_code for cache in ("mm", "encoder")] == [200, 200]
    assert_serves(http, models.policy)


def test_adapters_load_by_name_and_outlive_the_gateway(http, fleet, models):
    shared = models.folder / "shared"
    save_adapter(shared / "wide", seed=0, rank=16)
    assert "rank" in refusal(load(http, "step-1", shared / "wide"))
    assert "`step-1` does not exist" in refusal(http.post("/v1/completions", json={"model": "step-1"}), 404)
    first, second = save_adapter(shared / "a", seed=1), save_adapter(shared / "b", seed=2)
    assert load(http, "step-1", shared / "a").status_code == 200
    assert_serves(http, first, "step-1")
    assert "load_inplace" in refusal(load(http, "step-1", shared / "b"))
    assert load(http, "step-2", shared / "b").status_code == 200
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "step-1"}).status_code == 200

    fleet.wait_ready()
    assert http.post("/pause", params=KEEP).status_code == 200
    programs = [program(fleet, "translator"), program(fleet, "publisher")]
    fleet.gateway().kill()
    fleet.wait_ready()
    assert not any(each.is_running() and each.status() != "zombie" for each in programs)
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["m", "step-2", "viewer"]
    assert_serves(http, second, "step-2")
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "step-2"}).status_code == 200


def test_neither_a_broken_checkpoint_nor_a_killed_publisher_changes_anything(http, fleet, models, background):
    model = perturb(build_model("dense"), seed=2).bfloat16()
    del model.model.norm
    model.save_pretrained(folder := models.folder / "shared/partial")
    before = fleet.status().version
    update = partial(http.post, "/update_weights", json={"weight_dir": str(folder)})
    assert "model.norm.weight" in refusal(update())
    (publisher := program(fleet, "publisher")).suspend()
    interrupted = background.submit(update)
    time.sleep(0.5)
    publisher.kill()
    assert "Send this again" in refusal(interrupted.result(), 503)
    assert "model.norm.weight" in refusal(update())
    assert fleet.status().version == before
    assert_serves(http, models.policy)
