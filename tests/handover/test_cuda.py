from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from rollfleet.weights.sources import open_source
from tests.handover.receivers import handing_over

pytestmark = pytest.mark.gpu


def train_and_hand_over(folder):
    tensors = {f"{rows}": torch.randn(rows, 1000, device="cuda").bfloat16() for rows in (1, 7, 500, 4000, 3)}
    tensors["on the host"] = torch.randn(10)
    with handing_over(folder, slot_bytes=1 << 20) as pair:
        for version in (1, 2, 3):
            torch.cuda._sleep(10**8)  # The copies queue behind this, so a missing wait gives the old values.
            for tensor in tensors.values():
                tensor += 1
            assert pair.sender.hand_over(open_source(tensors, {}, False), "auto")() == version
            path = folder / f"{version}.safetensors"
            torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0, check_device=False)
            with safe_open(path, "pt") as file:
                assert file.metadata()["device"] == "cuda"
    return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.parametrize("expandable", [False, True])
def test_tensors_arrive_by_cuda_ipc(tmp_path, monkeypatch, expandable):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
    with ProcessPoolExecutor(1, get_context("spawn")) as trainer:
        assert trainer.submit(train_and_hand_over, tmp_path).result(timeout=300) == expandable
