"""Which pods leave, and what KubeRay is told."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rollfleet_operator.decisions import retirement
from rollfleet_operator.decisions.pods import replicas_of
from rollfleet_operator.objects.fleet import GroupSize
from tests.operator.samples import EARLIER, LONG_AGO, NOW, engine, fleet_of, pod, report

TWO = fleet_of(replicas=2)
OLD = fleet_of(replicas=2, engineArgs={"seed": 1})


def chosen(fleet, pods, answer):
    replicas = replicas_of(pods, answer)
    retirements = retirement.choose_retirements(fleet, replicas, reported=answer is not None)
    return [name for leaving in retirements for name in leaving.replica.names]


def size(fleet, pods, answer, gateway_runs=True):
    replicas = replicas_of(pods, answer)
    drained = retirement.drained_replicas(replicas, NOW, may_hold_samples=gateway_runs)
    return retirement.group_sizes(fleet, replicas, drained)["policy"]


def test_scaling_down_takes_the_engine_that_is_worth_least():
    pods = [pod(TWO, name) for name in "abc"]
    assert chosen(TWO, pods, report(engine("a"), engine("b", state="starting"), engine("c"))) == ["b"]
    assert chosen(TWO, [*pods[:2], pod(OLD, "c")], report(*map(engine, "abc"))) == ["c"]
    assert chosen(TWO, [*pods[:2], pod(TWO, "c", running=False)], None) == ["c"]


def test_the_group_shrinks_only_together_with_the_name_of_the_drained_pod():
    pods = [pod(TWO, "a"), pod(TWO, "b", leaving=EARLIER), pod(TWO, "c")]
    draining = report(engine("a"), engine("b", state="draining"), engine("c"))
    assert chosen(TWO, pods, draining) == []
    assert size(TWO, pods, draining) == size(TWO, pods, None) == GroupSize(3)
    assert size(TWO, pods, report(engine("a"), engine("c"), drained=["b"])) == GroupSize(2, ("b",))
    assert size(TWO, pods, None, gateway_runs=False) == GroupSize(2, ("b",))


def test_a_drain_has_a_deadline():
    assert size(fleet_of(replicas=0), [pod(TWO, "a", leaving=LONG_AGO)], None) == GroupSize(0, ("a",))


def test_a_roll_takes_one_engine_at_a_time_and_stops_at_a_bad_one():
    assert chosen(TWO, [pod(OLD, "a"), pod(OLD, "b")], report(engine("a"), engine("b"))) == ["a"]
    assert chosen(TWO, [pod(OLD, "a"), pod(OLD, "b")], None) == []
    assert chosen(TWO, [pod(OLD, "a", deleted=EARLIER), pod(OLD, "b")], report(engine("b"))) == []
    assert chosen(TWO, [pod(OLD, "b")], report(engine("b"))) == []
    halfway = [pod(TWO, "new"), pod(OLD, "b")]
    assert chosen(TWO, halfway, report(engine("new", state="failed", failures=9), engine("b"))) == []
    assert chosen(TWO, halfway, report(engine("new"), engine("b"))) == ["b"]


def test_a_fix_replaces_pods_that_never_served_all_at_once():
    assert chosen(TWO, [pod(OLD, "a"), pod(OLD, "b")], report(engine("a", state="failed", failures=1))) == ["a", "b"]
    assert chosen(TWO, [pod(OLD, name, running=False) for name in "ab"], None) == ["a", "b"]


def test_a_failing_pod_is_replaced_only_if_its_like_can_serve():
    pods, failing = [pod(TWO, "a"), pod(TWO, "b")], engine("a", state="failed", failures=3)
    assert chosen(TWO, pods, report(failing, engine("b"))) == ["a"]
    assert chosen(TWO, pods, report(failing, engine("b", state="failed", failures=3))) == []


def test_an_engine_that_spans_hosts_leaves_whole():
    fleet = fleet_of(replicas=0, pipelineParallelSize=2, hostsPerEngine=2)
    assert chosen(fleet, [pod(fleet, name, "2x-policy", replica="r") for name in "ab"], None) == ["a", "b"]
    leaving = [pod(fleet, name, "2x-policy", replica="r", leaving=EARLIER) for name in "ab"]
    assert size(fleet, leaving, report(drained=["a"])) == GroupSize(1)
    assert size(fleet, leaving, report(drained=["a", "b"])) == GroupSize(0, ("a", "b"))


def test_pods_of_a_removed_pool_are_drained():
    judged = fleet_of(auxiliary=[{"name": "judge", "model": "m"}])
    assert chosen(TWO, [pod(judged, "j", "judge"), pod(TWO, "a")], report(engine("j"), engine("a"))) == ["j"]


def test_only_pods_that_no_kubelet_will_finish_are_forced():
    def conditions(reason, ready):
        return [{"type": "DisruptionTarget", "status": "True", "reason": reason}, {"type": "Ready", "status": ready}]

    pods = [
        pod(TWO, "lost", deleted=EARLIER, conditions=conditions("DeletionByTaintManager", "False")),
        pod(TWO, "tainted", deleted=EARLIER, conditions=conditions("DeletionByTaintManager", "True")),
        pod(TWO, "evicted", deleted=EARLIER, conditions=conditions("EvictionByEvictionAPI", "False")),
        pod(TWO, "overdue", deleted=LONG_AGO),
        pod(TWO, "living"),
    ]
    assert [found.name for found in retirement.stranded(pods, NOW)] == ["lost", "overdue"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 4), st.lists(st.sampled_from(["serving", "draining", "drained", "terminating"]), max_size=6))
def test_kuberay_is_never_left_to_pick_a_pod(wanted, states):
    fleet = fleet_of(replicas=wanted)
    named = {f"{state}-{number}": state for number, state in enumerate(states)}
    pods = [
        pod(fleet, name, leaving="drain" in state and EARLIER, deleted=state == "terminating" and EARLIER)
        for name, state in named.items()
    ]
    group = size(fleet, pods, report(drained=[name for name, state in named.items() if state == "drained"]))
    assert {named[name] for name in group.workers_to_delete} <= {"drained", "terminating"}
    assert group.replicas == max(wanted, len(pods) - len(group.workers_to_delete))


def test_the_receiver_is_no_engine_and_goes_only_when_its_own_settings_change():
    fleet = fleet_of(replicas=0, nccl={})
    pods = [pod(fleet, "r", "nccl")]
    assert chosen(fleet, pods, report()) == []
    assert retirement.outdated_receivers(fleet_of(nccl={}, engineArgs={"seed": 1}), pods) == []
    assert retirement.outdated_receivers(fleet_of(nccl={}, gpuResourceName="amd.com/gpu"), pods) == pods
    assert retirement.outdated_receivers(fleet_of(), pods) == pods
