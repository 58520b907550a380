"""Each kernel against plain NumPy. Where there is no GPU, Triton's interpreter runs its kernels."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollfleet.weights import kernels, regions
from rollfleet.weights.regions import Edit, Region, bounded, from_numpy, to_numpy

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
GPU = INTERPRETED or torch.cuda.is_available()
seeded = settings(derandomize=True, deadline=None, max_examples=8 if INTERPRETED else 60, database=None)
CUDA = pytest.param("cuda", marks=() if INTERPRETED else pytest.mark.gpu)
on_each_device = pytest.mark.parametrize("kind", ["cpu", CUDA] if GPU else ["cpu"])


def backend(kind):
    return kernels.kernels_for(torch.device(kind)), torch.device("cpu" if INTERPRETED else kind)


def reference_digest(words):
    mixed = (np.arange(words.size, dtype=np.uint64) * 0x9E3779B1 + words.ravel()) % 2**32
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B % 2**32
    return int(((mixed ^ mixed >> 15) * 0xC2B2AE35 % 2**32).sum())


@st.composite
def sharded(draw):
    """A random matrix, and a grid of shards that are each held plainly, transposed, padded or misaligned."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    word_bytes = draw(st.sampled_from([1, 2, 4]))
    shape = draw(st.sampled_from([(1, 1), (3, 7), (64, 48), (1, 70_000), (520, 512)]))
    matrix = rng.integers(0, 256**word_bytes, shape).astype(f"u{word_bytes}")
    rows, columns = (sorted({0, size, draw(st.sampled_from([0, size // 2, size // 3]))}) for size in shape)
    layouts = st.sampled_from(["plain", "transposed", "padded", "misaligned"])
    cells = [(*r, *c, draw(layouts)) for r in zip(rows, rows[1:]) for c in zip(columns, columns[1:])]  # noqa: B905, RUF007
    return matrix, cells, rng


def hold(matrix, cells, device):
    held = []
    for top, bottom, left, right, layout in cells:
        words = from_numpy(matrix[top:bottom, left:right].copy()).to(device)
        if layout == "transposed":
            words = words.t().contiguous().t()
        elif layout == "padded":
            words = torch.nn.functional.pad(words, (0, 3))[:, :-3]
        elif layout == "misaligned":
            words = torch.nn.functional.pad(words.flatten(), (1, 0))[1:].view(words.shape)
        held.append(Region(0, top * matrix.shape[1] + left, matrix.shape[1], words))
    return held


def assert_holds(held, cells, matrix):
    for region, (top, bottom, left, right, _) in zip(held, cells, strict=True):
        assert np.array_equal(to_numpy(region.words.cpu()), matrix[top:bottom, left:right])


@on_each_device
@seeded
@given(sharded())
def test_shards_add_up_to_the_tensors_digest(kind, case):
    (matrix, cells, _), (run, device) = case, backend(kind)
    assert run.digester(hold(matrix, cells, device))()[:, 0].sum().item() == reference_digest(matrix)


@on_each_device
@seeded
@given(sharded(), st.booleans())
def test_an_edit_writes_what_it_foretold(kind, case, sparse):
    (old, cells, rng), (run, device) = case, backend(kind)
    held, new, edits = hold(old, cells, device), old.copy(), []
    start = int(rng.integers(0, old.size))
    values = rng.integers(1, 256, int(rng.integers(1, old.size - start + 1))).astype(old.dtype)
    if sparse:
        index = np.flatnonzero(rng.random(len(values)) < 0.2).astype(np.int32)
        new.ravel()[start + index] += values[index]
        for region in held:
            at, steps = region.select(start, index, values[index])
            edits.append(Edit(region, from_numpy(steps).to(device), from_numpy(at).to(device)))
    else:
        new.ravel()[start : start + len(values)] = values
        for region in held:
            first, words = region.cut(start, values)
            edits.append(Edit(region, from_numpy(words).to(device), first=first))
    editor = run.editor([edit for edit in edits if len(edit.values)])
    assert editor(False).sum().item() == reference_digest(new) - reference_digest(old)
    assert_holds(held, cells, old)
    editor(True)
    assert_holds(held, cells, new)


@on_each_device
@seeded
@given(sharded(), st.sampled_from([0, 0.01, 0.3]))
def test_changes_are_found_in_order(kind, case, share):
    (old, _, rng), (run, device) = case, backend(kind)
    old = old.ravel()[:20_001]
    new = old ^ (rng.integers(1, 256, len(old)) * (rng.random(len(old)) < share)).astype(old.dtype)
    expected = np.flatnonzero(new != old)
    pair = from_numpy(new).to(device), from_numpy(old).to(device)
    index, steps = run.changes(*pair, len(expected))
    assert index.tolist() == expected.tolist()
    assert np.array_equal(old[expected] + to_numpy(steps.cpu()), new[expected])
    assert run.changes(*pair, len(expected) - 1) is None


@on_each_device
@pytest.mark.parametrize("at", [0, 69_999])
def test_a_masked_word_is_found(kind, at):
    run, device = backend(kind)
    values = torch.full((3, 70_000), torch.finfo(torch.bfloat16).max, dtype=torch.bfloat16, device=device)
    values[1:, at] = -torch.inf
    held = [Region.flat(0, 0, regions.as_words(row)) for row in values]
    assert run.digester(held, [0x7F80, 0x7F80, 0])()[:, 1].bool().tolist() == [False, True, False]


def test_the_digest_sees_words_that_change_places():
    run, _ = backend("cpu")
    words = torch.arange(4096, dtype=torch.int16)
    orders = [words, words.flip(0), words.roll(1), words.view(64, 64).t().flatten()]
    assert len(set(run.digester([Region.flat(0, 0, order) for order in orders])()[:, 0].tolist())) == len(orders)


@pytest.mark.parametrize("shape", [(1, 250), (9, 30), (3, 130)])
def test_a_huge_region_is_split(monkeypatch, shape):
    monkeypatch.setattr(regions, "MAX_REGION_WORDS", 100)
    matrix = np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)
    parts = list(bounded(Region(0, 0, shape[1], from_numpy(matrix))))
    assert max(part.words.numel() for part in parts) <= 100
    assert backend("cpu")[0].digester(parts)()[:, 0].sum().item() == reference_digest(matrix)


@pytest.mark.skipif(GPU, reason="the tests above have run the GPU kernels")
def test_the_gpu_kernels_agree_when_interpreted():
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "cuda", "-p", "no:cacheprovider"]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]
