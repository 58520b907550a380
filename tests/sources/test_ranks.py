"""Functions that begin with `on_rank` run in each of the trainer's processes."""

import os
from contextlib import closing
from datetime import timedelta
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from rollfleet.errors import UnavailableError, WeightsError
from rollfleet.weights.sources import open_source, ranks, sharing, team_of
from rollfleet.weights.sources.units import Unit
from tests.sources.checkpoints import assert_same, collect, saved, served_config, specs
from tests.support.architectures import build_model, perturb
from tests.support.trainer_ranks import WRAPPERS, Ranks, checkpointed_and_compiled, fsdp1, fsdp2, train_step

small_rounds = patch.object(sharing, "ROUND_BYTES", 200_000)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    with Ranks(tmp_path_factory.mktemp("ranks")) as trainer:
        yield trainer


def succeeded(results):
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def everyones(source):
    """The tensors of all ranks. Each came from one, and the ranks did about as much as each other."""
    shares = source.team.gather(collect(source))
    sizes = [sum(tensor.nbytes for tensor in share.values()) for share in shares]
    assert len(shares) == dist.get_world_size()
    assert max(sizes) < 1.25 * min(sizes)
    whole = {name: tensor for share in shares for name, tensor in share.items()}
    assert len(whole) == sum(map(len, shares))
    return whole


def with_lora(architecture):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
    return perturb(peft.get_peft_model(build_model(architecture), config))


@small_rounds
def on_rank_train_and_read(wrapper, architecture, served):
    twin = build_model(architecture)
    model = WRAPPERS[wrapper](build_model(architecture))
    assert_same(everyones(open_source(model, specs(served), False)), served)
    mine = collect(open_source(model, specs(served), False)).keys()
    for _ in range(2):
        train_step(model, 0.1)
        train_step(twin, 0.1)
        with torch.no_grad():
            model(input_ids=torch.tensor([[1, 2]]))  # Leaves gathered copies behind.
        source = open_source(model, specs(served), False)
        tensors, expected = everyones(source), collect(open_source(twin, specs(served), False))
        torch.testing.assert_close(tensors, expected, rtol=0, atol=2e-3 if "mixed" in wrapper else 1e-6)
        assert max((tensors[name] - served[name]).abs().max() for name in served) > 1e-2
        assert collect(source).keys() == mine


@pytest.mark.parametrize("architecture", ["tied", "moe"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_ranks_share_out_the_trained_weights(trainer, wrapper, architecture):
    succeeded(trainer.run(on_rank_train_and_read, wrapper, architecture, saved(build_model(architecture))))


def on_rank_read_other_shapes(served):
    def model():
        return build_model("moe")

    for wrapped in (
        checkpointed_and_compiled(fsdp1, model()),
        checkpointed_and_compiled(fsdp2, model()),
        fsdp1(model(), sharding_strategy=ShardingStrategy.NO_SHARD),
        fsdp1(model(), sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True),
        fsdp2(model(), shape=(2, 1)),
        fsdp2(model()).state_dict(),
        fsdp2(model()).named_parameters(),
    ):
        assert_same(everyones(open_source(wrapped, specs(served), False, served_config(model()))), served)


def test_other_strategies_and_sharded_state_dicts(trainer):
    succeeded(trainer.run(on_rank_read_other_shapes, saved(build_model("moe"))))


@small_rounds
def on_rank_read_peft(wrapper, merged, adapter):
    model = WRAPPERS[wrapper](with_lora("biased"))
    for _ in range(2):
        assert_same(everyones(open_source(model, specs(merged), False)), merged)
        tensors = open_source(model, specs(merged), True).adapter.tensors
        assert_same(tensors, adapter if dist.get_rank() == 0 else {})
        train_step(model, 0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp1 original", "fsdp2"])
def test_peft_is_merged_or_sent_alone(trainer, wrapper):
    merged, adapter = saved(with_lora("biased").merge_and_unload()), saved(with_lora("biased"))
    succeeded(trainer.run(on_rank_read_peft, wrapper, merged, adapter))


@small_rounds
def on_rank_measure(wrapper, served):
    model = WRAPPERS[wrapper](build_model("dense", num_hidden_layers=16))
    source = open_source(model, served, False)
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in source.tensors():
            pass
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max().item()


@pytest.mark.parametrize("wrapper", ["fsdp1 whole", "fsdp2"])
def test_no_rank_holds_much_of_the_model(trainer, wrapper):
    served = saved(build_model("dense", num_hidden_layers=16))
    size = sum(tensor.nbytes for tensor in served.values())
    assert all(0 < peak < size / 4 for peak in succeeded(trainer.run(on_rank_measure, wrapper, specs(served))))


@small_rounds
def on_rank_fail(wrapper, served, how):
    model = WRAPPERS[wrapper](build_model("dense"))
    fails = dist.get_rank() == 1
    if fails and how == "differs":
        getattr(model, "module", model).extra = torch.nn.Linear(1, 1)
    with closing(open_source(model, specs(served), False).tensors()) as tensors:
        next(tensors)
        if fails and how == "exits":
            os._exit(1)
        if fails and how == "leaves":
            raise WeightsError("it holds NaN")
        with patch.object(Unit, "run", side_effect=torch.OutOfMemoryError("no room") if fails else Unit.run):
            list(tensors)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize(
    ("how", "cause"), [("leaves", "rank 1 failed"), ("raises", "no room"), ("differs", "not one model")]
)
def test_when_one_rank_fails_all_raise_and_can_try_again(trainer, wrapper, how, cause):
    served = saved(build_model("dense"))
    errors = trainer.run(on_rank_fail, wrapper, served, how)
    assert [type(error) for error in errors] == [WeightsError, WeightsError]
    assert cause in str(errors[0])
    assert succeeded(trainer.run(on_rank_count, wrapper, served)) == [len(served)] * 2


def on_rank_count(wrapper, served):
    return len(everyones(open_source(WRAPPERS[wrapper](build_model("dense")), specs(served), False)))


def on_rank_call_alone():
    team = team_of(WRAPPERS["ddp"](torch.nn.Linear(1, 1)))
    if team.rank == 0:
        impatient = patch.object(ranks, "MEETING_TIMEOUT", timedelta(seconds=0.5))
        with impatient, pytest.raises(UnavailableError, match="Every rank must call it"):
            team.gather(0)
    dist.barrier()
    return team.gather(team.rank)


def test_a_rank_that_is_absent_or_dead_is_not_waited_for(tmp_path):
    with Ranks(tmp_path) as trainer:
        assert succeeded(trainer.run(on_rank_call_alone)) == [[0, 1], [0, 1]]
        survivor, _ = trainer.run(on_rank_fail, "fsdp2", saved(build_model("dense")), "exits")
    assert isinstance(survivor, UnavailableError)
    assert "died" in str(survivor)


@small_rounds
def on_rank_read_in_two_dimensions(served):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    split = build_model("dense")
    for layer in split.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, mesh["tensor"], plan)
    groups = mesh.get_group("tensor"), mesh.get_group("data")
    for model in (
        fully_shard(split, mesh=mesh["data"]),
        fsdp2(build_model("dense"), shape=(2, 2)),
        fsdp1(build_model("dense"), sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=groups),
    ):
        assert_same(everyones(open_source(model, specs(served), False)), served)


def test_four_ranks_with_hybrid_sharding_or_tensor_parallelism(tmp_path):
    with Ranks(tmp_path, size=4) as trainer:
        succeeded(trainer.run(on_rank_read_in_two_dimensions, saved(build_model("dense"))))
