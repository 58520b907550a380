from rollfleet_runtime.fleet.cluster import Node
from rollfleet_runtime.fleet.placement import Occupant, plan
from tests.support.simulated_cluster import spec_of


def hosts(*gpus):
    return [Node(id=f"host{index}", address="", cpus=8, gpus=count) for index, count in enumerate(gpus)]


def pod(name, replica=None, revision="r1"):
    return Node(id=name, address="", cpus=4, gpus=1, pool="policy", pod=name, replica=replica, revision=revision)


def planned(nodes, places=(), revisions=None, cordoned=(), unready=(), **spec):
    occupants = [Occupant(place, place.name not in unready, retiring=False) for place in places]
    return plan(spec_of(**spec).pools(), revisions, nodes, occupants, set(cordoned))


def where(changes):
    return [[node.id for node in place.nodes] for place in changes.add]


def test_tensor_parallel_ranks_are_never_split():
    changes = planned(hosts(3, 3), replicas=3, tensorParallelSize=2)
    assert where(changes) == [["host0"], ["host1"]]
    assert changes.shortages["policy"].startswith("too few GPUs: only 2 of 3 engines fit")


def test_narrow_engines_leave_whole_hosts_for_wide_ones():
    judge = {"name": "judge", "model": "big", "tensorParallelSize": 4}
    assert where(planned(hosts(4, 2), replicas=2, auxiliary=[judge])) == [["host1"], ["host1"], ["host0"]]


def test_an_engine_spans_hosts_only_if_there_are_enough():
    spanning = {"replicas": 2, "pipelineParallelSize": 2, "hostsPerEngine": 2}
    assert where(planned(hosts(1, 1, 1), **spanning)) == [["host0", "host1"]]


def test_the_device_is_whatever_is_there():
    assert [planned(hosts(gpus)).add[0].settings.device for gpus in (0, 1)] == ["cpu", "gpu"]
    assert "too few GPUs" in planned(hosts(0), device="gpu").shortages["policy"]


def test_scaling_down_retires_an_engine_that_is_not_ready_first():
    places = planned(hosts(0), replicas=3).add
    assert planned(hosts(0), places, replicas=2).retire == ["policy-2"]
    assert planned(hosts(0), places, replicas=2, unready=["policy-0"]).retire == ["policy-0"]


def test_new_settings_roll_one_engine_at_a_time():
    changed = {"replicas": 3, "engineArgs": {"max_model_len": 64}}
    old, new = planned(hosts(0), replicas=3).add, planned(hosts(0), **changed).add
    assert planned(hosts(0), old, **changed).retire == ["policy-0"]
    assert planned(hosts(0), [new[0], *old[1:]], unready=["policy-0"], **changed).retire == []
    assert planned(hosts(0), new, **changed).retire == []


def test_with_revisions_each_whole_current_replica_of_pods_gets_an_engine():
    pods = [pod("a0", "a"), pod("b0", "b"), pod("a1", "a"), pod("c0", "c", "old"), pod("c1", "c", "old")]
    spanning = {"replicas": 0, "pipelineParallelSize": 2, "hostsPerEngine": 2, "revisions": {"policy": "r1"}}
    changes = planned(pods, **spanning)
    assert where(changes) == [["a0", "a1"]]
    drained = planned(pods, changes.add, cordoned=["a1"], **spanning)
    assert (drained.retire, drained.add) == (["policy-0"], [])
