"""The gateway program on a Ray cluster of two hosts."""

import json
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.architectures import build_model
from tests.support.fleets import RunningFleet, engine_processes
from tests.support.models import tiny_checkpoint
from tests.support.ray_hosts import ray_hosts
from tests.support.reference import worst_error

PROMPT = [5, 80, 300, 17]


@pytest.fixture(scope="module")
def hosts():
    with ray_hosts() as cluster:
        yield cluster


@pytest.fixture
def spanning_fleet(hosts, tmp_path):
    address, environment, _ = hosts
    spec = {"model": str(tiny_checkpoint(tmp_path / "model")), "device": "cpu"}
    (tmp_path / "wanted").write_text(json.dumps({"spec": spec | {"pipelineParallelSize": 2, "hostsPerEngine": 2}}))
    with socket.create_server(("127.0.0.1", 0)) as listener, (tmp_path / "log").open("w") as log:
        (tmp_path / "url").write_text(url := f"http://127.0.0.1:{listener.getsockname()[1]}")
        command = [sys.executable, "-m", "rollfleet_runtime.gateway", "--attached", f"--listen-fd={listener.fileno()}"]
        command += [
            f"--wanted={tmp_path}/wanted",
            f"--state-dir={tmp_path}",
            f"--ray-address={address}",
            f"--url={url}",
        ]
        environment = environment | {"ROLLFLEET_TOKEN": "token", "ROLLFLEET_STANDBY": "0"}
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], **streams) as gateway:
            fleet = RunningFleet(gateway, tmp_path, tmp_path / "log", "token")
            with fleet.watcher:
                yield fleet


def test_two_hosts_of_three_gpus_hold_two_engines_of_two_ranks(hosts):
    (first_host, first_gpus), (second_host, second_gpus) = hosts[2]
    assert first_host != second_host
    assert len(set(first_gpus)) == len(set(second_gpus)) == 2


def test_an_engine_spans_hosts_and_is_lost_whole(spanning_fleet):
    leader = spanning_fleet.wait_ready().engines[0].pid
    model = build_model("dense", seed=1)
    with spanning_fleet.client() as client:
        version = client.publish(model)
        (sample,) = client.generate([PROMPT], max_tokens=16, ignore_eos=True).samples
    assert worst_error({version: model}, PROMPT, sample) < 0.06
    raylets = psutil.Process(leader).parent().parent().children()
    (follower,) = [
        each for raylet in raylets for each in raylet.children() if "Engine" in each.name() and each.pid != leader
    ]
    engine_processes(follower.pid)[2][0].kill()
    status = spanning_fleet.wait_until(lambda status: status.engines[0].restarts, 60)
    assert "another of its hosts" in status.engines[0].reason
    assert not psutil.pid_exists(leader) or psutil.Process(leader).status() == psutil.STATUS_ZOMBIE
