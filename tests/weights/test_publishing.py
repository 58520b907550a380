"""From a trainer's tensors to an engine's, bit for bit."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from rollfleet import WeightsError
from rollfleet.weights import api, pieces, progress, scan, upload
from rollfleet.weights.publisher import Publisher
from rollfleet_runtime.weights import followers
from tests.support.architectures import build_model, perturb
from tests.weights.bare import TOKEN, BareEngine

NORM = "model.norm.weight"


def weights(seed=None, fraction=0.02):
    model = build_model("dense")
    return (model if seed is None else perturb(model, seed, fraction)).state_dict()


def assert_serves(fleet, tensors, version):
    assert [(engine.version, engine.holds(tensors), engine.held) for engine in fleet.engines] == [
        (version, True, False)
    ] * len(fleet.engines)


@pytest.mark.parametrize("snapshot", ["auto", "disk"])
@pytest.mark.parametrize("many_pieces", [False, True])
def test_each_version_equals_a_fresh_load(bare, monkeypatch, many_pieces, snapshot):
    if many_pieces:
        monkeypatch.setitem(scan.WINDOW_BYTES, "cpu", 50_002)
        monkeypatch.setattr(pieces, "MAX_BLOCK_CHANGES", 300)
        monkeypatch.setattr(pieces, "MAX_WHOLE_BLOCK_BYTES", 30_000)
        monkeypatch.setattr(upload, "_BACKLOG", 3)
    publish, a, b = bare.trainer(), weights(1), weights(2)
    mixed = b | {name: tensor for name, tensor in weights(3, 1.0).items() if "layers.1" in name}
    for version, tensors in enumerate([a, a, b, a, mixed, dict(reversed(a.items())), weights()], 1):
        assert publish(tensors, snapshot=snapshot) == version
        assert_serves(bare, tensors, version)


def test_only_what_differs_is_sent(bare):
    publish, first = bare.trainer(), weights(1)
    publish(first)
    publish(second := first | {NORM: first[NORM] + 1})
    bare.trainer()(second)
    bare.trainer()(first)
    whole, delta, same, one_tensor = (entry.size for entry in bare.service.history.versions.values())
    assert (same, max(delta, one_tensor) < 600, whole > 500_000) == (0, True, True)


def test_master_weights_are_cast_on_a_copy(bare):
    tensors = weights(1, 1.0)
    tensors["lm_head.weight"] = tensors["lm_head.weight"].t().contiguous().t()
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    publish = bare.trainer()
    publish(weights())
    publish(tensors)
    assert_serves(bare, tensors, 2)
    assert all(tensors[name].dtype == torch.float32 and torch.equal(tensors[name], before[name]) for name in before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: {name: tensor for name, tensor in t.items() if name != NORM}, f"missing: {NORM}"),
        (lambda t: [*t.items(), (NORM, t[NORM])], f"{NORM} was given twice"),
        (lambda t: t | {"value_head.weight": t[NORM]}, "value_head.weight is not a tensor of the served model"),
        (lambda t: t | {NORM: t[NORM][1:]}, rf"{NORM} has the shape \[127\]"),
        (lambda t: t | {NORM: t[NORM].index_fill(0, torch.tensor(5), torch.nan)}, f"{NORM} holds NaN"),
        (lambda t: t | {NORM: t[NORM] * 0 + 3.4e38}, f"{NORM} holds NaN or infinity as bfloat16"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, f"{NORM} is torch.int8"),
        (lambda t: t | {NORM: t[NORM].to("meta")}, NORM),
    ],
)
def test_a_bad_tensor_is_refused_by_name(bare, spoil, message):
    publish = bare.trainer()
    publish(weights(1))
    with pytest.raises(WeightsError, match=message):
        publish(spoil(weights(2)))
    assert_serves(bare, weights(1), 1)
    assert publish(weights(2)) == 2
    assert_serves(bare, weights(2), 2)


def test_two_trainers_get_one_order_of_versions(bare):
    together = threading.Barrier(2)

    def train(seed):
        publish, versions = bare.trainer(), {}
        for step in range(4):
            tensors = states[seed + step]
            together.wait()
            versions[publish(tensors)] = tensors
        return versions

    states = {seed: weights(seed) for seed in [*range(10, 14), *range(20, 24)]}
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(train, [10, 20])
    assert sorted([*first, *second]) == list(range(1, 9))
    assert_serves(bare, (first | second)[8], 8)
    assert bare.add_engine().holds((first | second)[8])


def test_the_trainer_may_change_its_weights_before_the_version_exists(bare):
    release = asyncio.Event()
    for engine in bare.engines:
        engine.before["stage"] = release.wait
    transport, tensors = bare.transport(), weights(1)
    pending = Publisher(transport).publish(tensors)
    for tensor in tensors.values():
        tensor.zero_()
    assert not pending.done()
    bare.call(release.set)
    assert pending.result() == 1
    assert_serves(bare, weights(1), 1)


def test_a_script_that_just_ends_keeps_its_last_version(bare, checkpoint):
    script = """if True:
        import sys, safetensors.torch, rollfleet.transport, rollfleet.weights.publisher as publishing
        tensors = {name: 2 * tensor for name, tensor in safetensors.torch.load_file(sys.argv[1]).items()}
        publishing.Publisher(rollfleet.transport.Transport(*sys.argv[2:])).publish(tensors)
    """
    subprocess.run([sys.executable, "-c", script, checkpoint / "model.safetensors", bare.url, TOKEN], check=True)
    assert_serves(bare, {name: 2 * tensor for name, tensor in weights().items()}, 1)


def test_a_stalled_engine_is_held_until_it_has_caught_up(bare, monkeypatch):
    monkeypatch.setattr(followers, "GRACE_S", 0.3)
    (slow, other), publish, release = bare.engines, bare.trainer(), asyncio.Event()
    slow.before["stage"] = release.wait
    assert [publish(weights(seed)) for seed in (1, 2, 3)] == [1, 2, 3]
    assert (slow.held, slow.version, slow.holds(weights())) == (True, 0, True)
    bare.call(release.set)
    bare.wait_until(lambda: not slow.held and not other.held)
    assert_serves(bare, weights(3), 3)


@pytest.mark.parametrize("method", ["stage", "commit"])
def test_an_engine_that_fails_leaves_the_others_to_move_on(bare, method):
    async def die():
        raise ConnectionError("gone")

    failing, other = bare.engines
    failing.before[method] = die
    assert bare.trainer()(weights(1)) == 1
    assert ("gone" in failing.failure, other.failure, other.holds(weights(1))) == (True, None, True)


def test_memory_that_went_bad_takes_the_engine_out_of_service(bare):
    bad, good = bare.engines
    bad.tensors["lm_head.weight"].view(torch.int16)[3, 3] ^= 1
    first = weights()
    bare.trainer()(first | {NORM: first[NORM] + 1})
    assert ("lm_head.weight is corrupt" in bad.failure, good.version) == (True, 1)


def test_an_engine_that_joins_during_a_publish_serves_only_the_latest(bare, checkpoint):
    publish, joining, release = bare.trainer(), BareEngine(checkpoint), asyncio.Event()
    publish(weights(1))
    joining.before["replay"] = release.wait
    with ThreadPoolExecutor() as threads:
        admitted = threads.submit(bare.add_engine, joining)
        publish(weights(2))
        assert joining not in bare.engines
        bare.call(release.set)
        admitted.result()
    assert_serves(bare, weights(2), 2)


def test_the_served_tensors_are_listed(bare):
    transport = bare.transport()
    listed = {spec.name: (spec.shape, spec.dtype) for spec in transport.run(api.tensors(transport))}
    assert listed == {name: (tuple(tensor.shape), "bfloat16") for name, tensor in weights().items()}


def test_a_long_upload_shows_progress(bare, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    monkeypatch.setattr(pieces, "MAX_WHOLE_BLOCK_BYTES", 30_000)
    bare.trainer()(weights(1))
    assert "Publishing weights: " in capsys.readouterr().err


def test_a_snapshot_on_the_host_is_rewritten_in_the_memory_of_the_last(bare, monkeypatch):
    monkeypatch.setitem(scan.WINDOW_BYTES, "cpu", 1 << 14)
    publisher, tensors = Publisher(bare.transport()), weights(1)
    with closing(publisher):
        publisher.publish(tensors).result()
        for version in (2, 3):
            # Held, so that malloc cannot give their addresses out again.
            before = list(publisher._snapshot.windows.values())
            for tensor in tensors.values():
                tensor.view(-1)[version::50] += 1
            assert_serves(bare, tensors, publisher.publish(tensors).result())
            fresh = {each.data_ptr() for each in publisher._snapshot.windows.values()} - {w.data_ptr() for w in before}
            assert len(fresh) <= 2 < len(before)
