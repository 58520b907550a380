import json
import subprocess

import yaml

from tests.operator.programs import programs
from tests.support.prometheus import CHART, RULE_FILES


def test_the_chart_holds_the_alerts_and_the_dashboard_as_their_files_have_them():
    values = "prometheus.rules.enabled=true,prometheus.rules.labels.release=mine,grafana.dashboard.enabled=true"
    command = [programs() / "helm", "template", CHART, "--api-versions=ray.io/v1", f"--set={values}"]
    objects = {body["kind"]: body for body in yaml.safe_load_all(subprocess.check_output(command)) if body}
    rules, dashboard = objects["PrometheusRule"], objects["ConfigMap"]
    assert rules["spec"]["groups"] == [
        each for path in RULE_FILES for each in yaml.safe_load(path.read_text())["groups"]
    ]
    assert json.loads(dashboard["data"]["rollfleet.json"]) == json.loads((CHART / "files/dashboard.json").read_text())
    assert (rules["metadata"]["labels"]["release"], dashboard["metadata"]["labels"]["grafana_dashboard"]) == (
        "mine",
        "1",
    )
