"""Changes that a user makes to a running fleet. None loses a sample or a version."""

import json

from tests.operator.kubectl import eventually


def processes(fleet):
    return {(engine.pods[0], engine.pid) for engine in fleet.engines()}


def test_scaling_down_removes_exactly_the_drained_pod(fleet):
    fleet.kubectl("scale", f"rolloutcluster/{fleet.name}", "--replicas=3")
    fleet.wait_ready()
    before = processes(fleet)
    # Whichever pod KubeRay would pick, this makes the operator pick the one in the middle.
    chosen = sorted(fleet.pods())[1]
    with fleet.under_load():
        fleet.kubectl("annotate", "rfc", fleet.name, "rollfleet.dev/paused=true")
        fleet.wait_for("Paused")
        fleet.kubectl("label", "pod", chosen, "rollfleet.dev/revision=old", "--overwrite")
        fleet.kubectl("scale", f"rolloutcluster/{fleet.name}", "--replicas=2")
        fleet.kubectl("annotate", "rfc", fleet.name, "rollfleet.dev/paused-")
        fleet.wait_ready(without=[chosen])
    assert processes(fleet) == {process for process in before if process[0] != chosen}


def test_samples_wait_while_scaled_to_zero_and_an_autoscaler_can_scale_up(fleet):
    with fleet.under_load():
        fleet.change(replicas=0)
        fleet.wait_for("ScaledToZero")
        eventually(lambda: not fleet.pods())
        fleet.change(replicas=1)
        target = {"apiVersion": "rollfleet.dev/v1alpha1", "kind": "RolloutCluster", "name": fleet.name}
        spec = {"scaleTargetRef": target, "minReplicas": 2, "maxReplicas": 2}
        autoscaler = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "spec": spec}
        fleet.kubectl.apply(autoscaler | {"metadata": {"name": fleet.name}})
        eventually(lambda: fleet.status["replicas"] == 2)
        fleet.kubectl("delete", "hpa", fleet.name)
        fleet.wait_ready()
    assert len(fleet.kubectl.items("pods", f"-l={fleet.status['selector']}")) == 2


def test_new_settings_roll_one_engine_at_a_time_and_bad_ones_stop_at_the_first(fleet):
    old, others = set(fleet.pods()), fleet.identities("head", "gateway")
    with fleet.under_load():
        fleet.change(engineArgs={"max_num_sequences": 64})
        assert "max_num_sequences" in fleet.wait_for("BadEngineArgument")["message"]
        assert (len(old & fleet.pods().keys()), fleet.status["readyReplicas"]) == (1, 1)

        def rolled():
            status = fleet.status
            assert status["readyReplicas"] >= 1, json.dumps(status)
            return fleet.kubectl.condition(fleet.name).get("reason") == "Serving"

        fleet.change(engineArgs={"max_num_sequences": None, "max_num_seqs": 64})
        eventually(rolled, 500, pause=1)
    assert not old & fleet.pods().keys()
    assert fleet.identities("head", "gateway") == others


def test_suspend_and_resume_at_the_same_version(fleet):
    with fleet.under_load():
        fleet.change(suspend=True)
        eventually(lambda: not [name for name in fleet.leftovers() if name.startswith("pod/")], 180, pause=1)
        assert fleet.wait_for("Suspended")
        assert fleet.status["version"] == 1
        fleet.change(suspend=False)
        fleet.wait_ready()


def test_upgrading_the_operator_restarts_no_engine(fleet):
    before, gateway = processes(fleet), fleet.identities("gateway")
    fleet.installation.helm_upgrade("--set=runtimeImage.cpuTag=next", "--set=replicas=2")
    try:
        # Once the new operator has written the conditions again, it has looked at everything.
        fleet.kubectl.patch("rfc", fleet.name, {"status": {"conditions": []}}, "--subresource=status")
        fleet.wait_ready()
        assert (processes(fleet), fleet.identities("gateway")) == (before, gateway)
    finally:
        fleet.installation.helm_upgrade("--reset-values")


def test_a_change_to_the_gateway_restarts_it_alone(fleet):
    before, gateway = processes(fleet), fleet.identities("gateway")
    with fleet.under_load():
        fleet.change(rollout={"tokensPerChunk": 64})
        fleet.wait_ready(without=gateway)
    assert processes(fleet) == before


def test_deleting_the_secret_rotates_the_tokens(fleet):
    token, pods = fleet.token, fleet.identities("engine", "head", "gateway")
    fleet.kubectl("delete", "secret", f"{fleet.name}-token")
    fleet.wait_ready(without=pods)
    assert fleet.token != token
