"""Stock trainers sending whole weights over NCCL to a fleet on the same GPU."""

import copy
import socket

import pytest
import requests
import torch

from benchmarks.models import ENGINE_ARGS
from tests.support.architectures import build_model, perturb
from tests.support.fleets import running_fleet
from tests.support.models import tiny_checkpoint
from tests.weights.checks import assert_matches

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STEPS = 3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def with_token(fleet):
    return fleet.url.replace("://", f"://trainer:{fleet.token}@")


def share_of_letters(completions, **_):
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in completions]


def grpo_trainer(fleet, model, output):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        str(output),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=with_token(fleet),
        vllm_group_port=free_port(),
        max_steps=STEPS,
        learning_rate=5e-3,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=8,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    return GRPOTrainer(str(model), share_of_letters, config, Dataset.from_list([{"prompt": "A word:"}] * 32))


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    for name, value in {"VLLM_HOST_IP": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    arguments = ENGINE_ARGS | {"skip_tokenizer_init": False, "max_model_len": 512, "max_num_seqs": 16}
    arguments |= {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 28}
    spec = {"model": tiny_checkpoint(tmp_path / "model"), "nccl": {}, "engineArgs": arguments}
    with running_fleet(tmp_path, spec) as running:
        yield running


def test_trl_sends_whole_weights_and_the_engine_matches(fleet, tmp_path):
    trainer = grpo_trainer(fleet, tmp_path / "model", tmp_path / "output")
    trainer.train()
    trainer.vllm_generation.sync_weights()
    version = fleet.status().version
    assert version >= STEPS
    with fleet.client() as client:
        assert_matches(client, trainer.model.eval(), version)
        with pytest.raises(AssertionError):
            assert_matches(client, build_model("dense"), version)


def test_vllms_own_sender_is_received_and_an_incomplete_update_changes_nothing(fleet):
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

    model = build_model("dense").cuda()
    group = {"master_address": "127.0.0.1", "master_port": free_port(), "world_size": 2}
    sender = NCCLTrainerWeightTransferEngine.trainer_init(
        NCCLTrainerInitInfo(rank=0, packed_buffer_size_bytes=300_000, **group),
        client=HTTPVLLMWeightSyncClient(with_token(fleet)),
        source=ModuleSource(model),
    )
    with fleet.client() as client:
        for version in (1, 2):
            perturb(model, seed=version)
            sender.send_weights()
            assert_matches(client, model, version)
        headless = perturb(copy.deepcopy(model))
        del headless.lm_head
        sender.source = ModuleSource(headless)
        with pytest.raises(requests.HTTPError) as refused:
            sender.send_weights()
        assert "missing: lm_head.weight" in refused.value.response.text
        assert_matches(client, model, 2)
