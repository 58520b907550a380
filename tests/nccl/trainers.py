"""Stock trainers that send whole weights to a fleet, and check what it then samples from.

    python -m tests.nccl.trainers vllm|trl URL MODEL_FOLDER

As a program, since a trainer that waits inside NCCL can only be killed. SIGUSR1 prints its stacks.
"""

import copy
import faulthandler
import signal
import sys
import tempfile

import pytest
import requests
import torch

from benchmarks.stock_server import free_port
from rollfleet import Client
from tests.support.architectures import build_model, perturb
from tests.weights.checks import assert_matches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 3


def send_with_vllm(url, _model_folder=None):
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

    model = build_model("dense").to(DEVICE)
    group = {"master_address": "127.0.0.1", "master_port": free_port(), "world_size": 2}
    sender = NCCLTrainerWeightTransferEngine.trainer_init(
        NCCLTrainerInitInfo(rank=0, packed_buffer_size_bytes=300_000, **group),
        client=HTTPVLLMWeightSyncClient(url),
        source=ModuleSource(model),
    )
    with Client(url) as client:
        start = client.status().version
        for step in (1, 2):
            perturb(model, seed=step)
            sender.send_weights()
            assert_matches(client, model, start + step)
        headless = perturb(copy.deepcopy(model))
        del headless.lm_head
        sender.source = ModuleSource(headless)
        with pytest.raises(requests.HTTPError) as refused:
            sender.send_weights()
        assert "missing: lm_head.weight" in refused.value.response.text
        assert_matches(client, model, start + 2)
        sender.source = ModuleSource(perturb(model, seed=3))
        sender.send_weights()
        assert_matches(client, model, start + 3)


def share_of_letters(completions, **_):
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in completions]


def train_with_trl(url, model_folder):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    with Client(url) as client, tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output,
            use_vllm=True,
            vllm_mode="server",
            vllm_server_base_url=url,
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
        start = client.status().version
        trainer = GRPOTrainer(model_folder, share_of_letters, config, Dataset.from_list([{"prompt": "A word:"}] * 32))
        trainer.train()
        trainer.vllm_generation.sync_weights()
        assert_matches(client, trainer.model.eval(), version := start + STEPS + 1)
        with pytest.raises(AssertionError):
            assert_matches(client, build_model("dense"), version)


TRAINERS = {"vllm": send_with_vllm, "trl": train_with_trl}

if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    TRAINERS[sys.argv[1]](*sys.argv[2:])
