"""vLLM's own NCCL sender, through the routes and the receiver to real engines, with a stand-in for the GPU."""

from tests.nccl.trainers import send_with_vllm
from tests.nccl.without_gpu import stand_in


def test_whole_updates_are_published_and_an_incomplete_one_changes_nothing(fleet, http, monkeypatch):
    stand_in(monkeypatch)
    monkeypatch.setattr("tests.nccl.trainers.DEVICE", "cpu")
    send_with_vllm(fleet.url.replace("://", f"://trainer:{fleet.token}@"))
    assert "/finish_weight_update was refused. tensors are missing: lm_head.weight" in fleet.log.read_text()

    assert http.post("/update_weights", json={"update_info": {"names": ["a"]}}).status_code == 400
    assert "/update_weights was refused. Bad update_info" in fleet.log.read_text()
    assert http.post("/shutdown_weight_transfer_engine").status_code == 200
    assert http.post("/start_weight_update").status_code == 400
