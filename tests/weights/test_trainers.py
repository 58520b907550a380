"""Real trainers against a real fleet. Functions that begin with `on_rank` run in each of a trainer's processes."""

import copy
import os
import socket
from unittest.mock import patch

import peft
import psutil
import pytest
import torch
import torch.distributed as dist

from rollfleet import Client, InvalidRequestError, UnavailableError, WeightsError
from rollfleet.weights.scan import Scan
from tests.support.architectures import build_model, perturb
from tests.support.trainer_ranks import WRAPPERS, Ranks, checkpointed_and_compiled, train_step
from tests.weights.checks import assert_matches

LEARNING_RATE = 0.2


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    with Ranks(tmp_path_factory.mktemp("ranks")) as trainer:
        yield trainer


def start_model(seed, lora=False):
    model = build_model("dense", seed)
    if not lora:
        return model
    torch.manual_seed(seed)
    return perturb(peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")))


def on_rank_train(url, token, wrapper, seed, lora=False, **options):
    """Publishes whole weights, then changes, while it trains on."""
    model = checkpointed_and_compiled(WRAPPERS[wrapper], start_model(seed, lora))
    with Client(url, token) as client:
        first = client.publish(model, wait=False, **options)
        train_step(model._orig_mod, LEARNING_RATE)
        return first.result(), client.publish(model, **options)


@pytest.mark.parametrize(
    ("seed", "wrapper", "options"),
    [
        (21, "ddp", {}),
        (22, "fsdp1", {}),
        (23, "fsdp2", {}),
        (24, "fsdp1 original", {"lora": True}),
        (25, "fsdp2", {"lora": True}),
        (26, "fsdp2", {"same_host": True}),
    ],
    ids=str,
)
def test_the_fleet_matches_a_trainer_of_two_ranks(fleet, trainer, seed, wrapper, options):
    before = fleet.status().version
    results = trainer.run(on_rank_train, fleet.url, fleet.token, wrapper, seed, **options)
    assert results == [(before + 1, before + 2)] * 2
    twin = start_model(seed, options.get("lora", False))
    untrained = copy.deepcopy(twin)
    train_step(twin, LEARNING_RATE)
    with fleet.client() as client:
        assert_matches(client, twin, before + 2)
        with pytest.raises(AssertionError):
            assert_matches(client, untrained, before + 2)


def on_rank_fail(url, token, wrapper, how):
    model = WRAPPERS[wrapper](start_model(27))
    fails, add, added = dist.get_rank() == 1, Scan.add, []

    def add_or_fail(scan, name, tensor):
        added.append(name)
        if fails and len(added) == 5:
            if how == "dies":
                os._exit(1)
            if how == "runs out of memory":
                raise MemoryError("no room")
            tensor = tensor * torch.nan
        add(scan, name, tensor)

    with Client(url, token) as client, patch.object(Scan, "add", add_or_fail):
        return client.publish(model)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("how", "own_error"), [("holds NaN", WeightsError), ("runs out of memory", MemoryError)])
def test_when_one_rank_fails_every_rank_raises(fleet, trainer, wrapper, how, own_error):
    before = fleet.status().version
    errors = trainer.run(on_rank_fail, fleet.url, fleet.token, wrapper, how)
    assert [type(error) for error in errors] == [WeightsError, own_error]
    assert fleet.status().version == before
    assert trainer.run(on_rank_train, fleet.url, fleet.token, wrapper, 28) == [(before + 1, before + 2)] * 2


def test_when_one_rank_dies_the_other_raises(fleet, tmp_path):
    before = fleet.status().version
    with Ranks(tmp_path) as trainer:
        survivor, _ = trainer.run(on_rank_fail, fleet.url, fleet.token, "fsdp1", "dies")
    assert isinstance(survivor, UnavailableError)
    assert fleet.status().version == before


def test_a_trainer_on_the_same_host_hands_over(fleet):
    model = start_model(29)
    with fleet.client() as client:
        version = client.publish(model, same_host=True)
        assert_matches(client, model, version)
        processes = psutil.Process(fleet.process.pid).children(recursive=True)
        (receiver,) = [process for process in processes if process.name().startswith("ray::Receiver")]

        with pytest.raises(WeightsError, match=r"model\.norm\.weight holds NaN"):
            client.publish(model.state_dict() | {"model.norm.weight": torch.full([128], torch.nan)}, same_host=True)
        published = copy.deepcopy(perturb(model, fraction=0.1, scale=0.1))
        pending = client.publish(model, same_host=True, wait=False)
        perturb(model, seed=1)
        assert pending.result() == version + 1
        assert_matches(client, published, version + 1)
        assert receiver.is_running()
    receiver.wait(30)


def test_a_trainer_on_another_host_cannot_hand_over(fleet):
    elsewhere = patch.object(socket, "gethostname", return_value="elsewhere")
    with fleet.client() as client, elsewhere, pytest.raises(InvalidRequestError, match="not one of the fleet's"):
        client.publish(start_model(29), same_host=True)
