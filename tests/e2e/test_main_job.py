from tests.operator.kubectl import eventually


def test_apply_sample_publish_sample_delete(installation, new_fleet):
    kubectl, fleet = installation.kubectl, new_fleet(replicas=2)
    kubectl("wait", "--for=condition=Ready", f"rolloutcluster/{fleet.name}", "--timeout=500s")
    assert (fleet.status["version"], fleet.status["readyReplicas"]) == (0, 2)
    assert sorted(pod for engine in fleet.engines() for pod in engine.pods) == sorted(fleet.pods())
    fleet.check_sample()
    fleet.publish()
    fleet.check_sample()
    eventually(lambda: fleet.status["version"] == 1)

    logs = kubectl("logs", f"-l=rollfleet.dev/fleet={fleet.name}", "--tail=-1", "--all-containers")
    logs += installation.system("logs", "deployment/rollfleet-operator") + kubectl("get", "events,rfc", "-oyaml")
    assert fleet.token not in logs

    with installation.operator_down():
        kubectl("delete", "rolloutcluster", fleet.name, "--timeout=10s")
        eventually(lambda: fleet.leftovers() == [f"persistentvolumeclaim/{fleet.name}-weights"], 120, pause=1)

    kubectl.apply(fleet.manifest)
    fleet.wait_ready()
    assert fleet.status["version"] == 1
    fleet.check_sample()
