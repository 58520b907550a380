"""Which loaders can be patched. Anything but plain copies must raise a doubt, and tracing must change nothing."""

import pytest
import torch

from rollfleet.weights.kernels import digest_of, kernels_for
from rollfleet.wire.weights import Catalog, TensorSpec
from rollfleet_runtime.engine.weights.geometry import NotPatchableError, regions_of
from rollfleet_runtime.engine.weights.tracing import trace_loading, watch_new_tensors, watching_reads

CPU = torch.device("cpu")
CATALOG = Catalog(tensors=[TensorSpec("w", (8, 12), "bfloat16")])
VALUES = torch.arange(96, dtype=torch.bfloat16).view(8, 12)


class Model(torch.nn.Module):
    def __init__(self, shape, load):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16), requires_grad=False)
        self.load = load
        self.load_weights([("w", VALUES)])

    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "w":
                self.load(self, tensor)


def plain(model, tensor):
    model.weight.data.copy_(tensor)


def halves_swapped(model, tensor):
    model.weight[:, :6].copy_(tensor[:, 6:])
    model.weight[:, 6:].copy_(tensor[:, :6])


def interleaved(model, tensor):
    model.weight[:4].copy_(tensor[::2])
    model.weight[4:].copy_(tensor[1::2])


def columns_interleaved(model, tensor):
    model.weight[0].copy_(tensor[:, ::2])
    model.weight[1].copy_(tensor[:, 1::2])


def padded(model, tensor):
    model.weight[:8].copy_(tensor)
    model.weight[8:].fill_(0)


def prepared(model, prepare):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    trace = trace_loading(model, [*CATALOG.tensors, TensorSpec("ignored", (2,), "float32")])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    check = watch_new_tensors(model, trace)
    with watching_reads(trace):
        prepare(model)
    check()
    return trace


@pytest.mark.parametrize(
    ("shape", "load", "prepare"),
    [
        ((8, 12), plain, id),
        ((12, 8), lambda m, t: m.weight.copy_(t.t()), id),
        ((4, 3, 8), lambda m, t: m.weight.copy_(t.view(8, 3, 4).permute(2, 1, 0)), id),
        ((8, 12), halves_swapped, id),
        ((8, 12), interleaved, id),
        ((2, 8, 6), columns_interleaved, id),
        ((10, 12), padded, id),
        ((8, 12), lambda m, t: (plain(m, t), plain(m, t.to("cpu"))), id),
        ((8, 12), plain, lambda m: m.weight.data.copy_(m.weight.data)),
        ((8, 12), plain, lambda m: setattr(m, "view", m.weight.t())),
    ],
)
def test_copies_are_mapped_to_their_place_in_the_checkpoint(shape, load, prepare):
    trace = prepared(Model(shape, load), prepare)
    assert trace.used == {"w"}
    assert kernels_for(CPU).digester(regions_of(trace, CATALOG, CPU))()[:, 0].sum().item() == digest_of(VALUES)


@pytest.mark.parametrize(
    ("load", "prepare"),
    [
        (lambda m, t: plain(m, t + 1), id),
        (lambda m, t: (plain(m, t), m.weight.mul_(2)), id),
        (lambda m, t: (plain(m, t), m.weight[0].zero_()), id),
        (lambda m, t: (plain(m, t), setattr(m, "fused", m.weight * 2)), id),
        (lambda m, t: (plain(m, t), m.register_buffer("kept", t)), id),
        (lambda m, t: plain(m, t) if t.max().item() else None, id),
        (lambda m, t: plain(m, t[:1]), id),
        (lambda m, t: plain(m, t.view(torch.float16)), id),
        (plain, lambda m: m.weight.mul_(2)),
        (plain, lambda m: setattr(m, "closure", m.weight.t().contiguous().matmul)),
        (plain, lambda m: setattr(m, "weight", torch.nn.Parameter(torch.empty(0)))),
        (plain, lambda m: setattr(m, "made_by_a_custom_kernel", torch.empty(96))),
    ],
)
def test_anything_else_is_reloaded(load, prepare):
    with pytest.raises(NotPatchableError):
        regions_of(prepared(Model((8, 12), load), prepare), CATALOG, CPU)
