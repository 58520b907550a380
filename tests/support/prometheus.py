"""A real Prometheus on loopback, and the chart's queries."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import yaml

from tests.support.conda import installed

CHART = Path(__file__).parents[2] / "charts/rollfleet"
RULE_FILES = sorted((CHART / "files/alerts").glob("*.yaml"))
_VARIABLES = {"$__rate_interval": "1m", "$namespace": "team", "$fleet": "test"}


def alerts():
    groups = [group for path in RULE_FILES for group in yaml.safe_load(path.read_text())["groups"]]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def dashboard_queries():
    """By panel and legend, as Grafana would send them."""
    text = (CHART / "files/dashboard.json").read_text()
    for name, value in _VARIABLES.items():
        text = text.replace(name, value)
    panels = json.loads(text)["panels"]
    return {
        (each["title"], target.get("legendFormat")): target["expr"] for each in panels for target in each["targets"]
    }


class Prometheus:
    def __init__(self, http):
        self._http = http

    def get(self, route, **arguments):
        reply = self._http.get(f"/api/v1/{route}", params=arguments)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def values(self, query):
        """Those that are numbers."""
        return [
            float(each["value"][1]) for each in self.get("query", query=query)["result"] if each["value"][1] != "NaN"
        ]

    def wait_for(self, query, timeout=60):
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self._http.get("/-/ready").is_success and (values := self.values(query)):
                    return values
            time.sleep(0.1)
        raise AssertionError(f"Nothing matched {query} in {timeout} s")


@contextmanager
def prometheus(folder, fleet, operator_port):
    """Scrapes the two, with the labels that their PodMonitors give, and evaluates the chart's alerts."""
    gateway = {"targets": [fleet.url.removeprefix("http://")], "labels": {"namespace": "team", "fleet": "test"}}
    jobs = [
        {"job_name": "gateway", "authorization": {"credentials": fleet.token}, "static_configs": [gateway]},
        {"job_name": "operator", "static_configs": [{"targets": [f"127.0.0.1:{operator_port}"]}]},
    ]
    intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = {"global": intervals, "scrape_configs": jobs, "rule_files": list(map(str, RULE_FILES))}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = installed("prometheus", ["prometheus=2.34.0"]) / "prometheus"
    command = [program, f"--web.listen-address={address}", "--log.level=warn"]
    with (
        subprocess.Popen(command, cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        try:
            yield Prometheus(http)
        finally:
            process.kill()
