import random
from types import SimpleNamespace

import msgspec
import numpy as np

from rollfleet.results import read_group
from rollfleet.wire.samples import Finished
from rollfleet.wire.sampling import Sampling
from rollfleet_runtime.engine.progress import ProgressWriter
from rollfleet_runtime.engine.running import Running
from rollfleet_runtime.link.messages import Leg
from rollfleet_runtime.rollouts.router import Router
from rollfleet_runtime.rollouts.work import Group, Lane, Sample


def running(ticket=0, prefix=None, **sampling):
    return Running(Leg(ticket, 0, prefix), Sampling(**sampling), True, 10**6, None)


def step(sample, token, version=0):
    rows = SimpleNamespace(logprobs=np.array([[-1, -0.5, -np.inf]], "f4"), logprob_token_ids=np.array([[token, 8, 9]]))
    sample.extend([token], rows, version, False)


def test_records_rebuild_every_running_sample_in_bounded_memory():
    rng, writer, lane, router = random.Random(0), ProgressWriter(), Lane(64, [].append), Router()
    samples = {}
    for ticket in range(2000):
        samples[ticket] = running(ticket, logprobs=2)
        lane.running[ticket] = Sample(Group(0, b"", None, print), 0)
        if len(samples) > 8:
            finished = rng.choice(list(samples)[1:])
            del samples[finished], lane.running[finished]
        for sample in samples.values():
            step(sample, rng.randrange(100), version=ticket // 100)
        router.receive(lane, [writer.write(samples.values())])
        assert sum(map(len, lane.records)) < 4 * 45 * sum(len(sample.ids) for sample in samples.values())
    assert lane.reported_tokens() == {lane.running[ticket]: sample.tokens() for ticket, sample in samples.items()}


def test_top_logprobs_join_across_legs_and_routed_experts_across_steps():
    first = running(logprobs=2)
    step(first, 3)
    second = running(prefix=first.tokens(), logprobs=2, routed_experts=True)
    step(second, 4, version=1)
    experts = np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
    second.note_experts(experts[:3])
    second.note_experts(experts[3:])
    encoded = msgspec.Raw(msgspec.msgpack.encode(second.complete(False, None, None)))
    (sample,) = read_group(Finished(0, None, [encoded]), b"", None).samples
    assert (sample.token_ids, sample.versions, sample.top_logprobs) == ([3, 4], [0, 1], [{8: -0.5}] * 2)
    assert sample.routed_experts.tolist() == experts.tolist()


def test_a_stop_string_cuts_a_steps_routed_experts_where_it_cuts_its_tokens():
    stops = SimpleNamespace(update=lambda *_: "stop", num_output_tokens=lambda: 1)
    sample = Running(Leg(0, 0, None), Sampling(routed_experts=True), False, 10, stops)
    sample.extend([4, 5, 6], SimpleNamespace(logprobs=np.zeros((3, 1), "f4")), 0, False)
    sample.note_experts(np.zeros((7 + 2, 2, 4), "u1"))
    assert (list(sample.ids), sample.complete(False, None, None).routed_experts.shape) == ([4], [7, 2, 4])
