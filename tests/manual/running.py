"""Runs a page's examples on a real fleet. Every Python block and shell command runs, unless it is excused here."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.manual.pages import PAGES, examples
from tests.support.architectures import build_model
from tests.support.conda import installed

# How the example begins, and why it is only checked, by test_pages.py.
NOT_RUN = {
    r"\$ ": "is in a transcript, which shows a fleet in some state of its own",
    r"make ": "the suite itself, the demo that tests/examples runs, and builds that take minutes",
    r"(\w+=\S+ )*\S*pytest ": "the suite itself",
    r"helm |kubectl ": "needs a cluster; tests/operator and tests/e2e run its like",
    r"SOURCE=|(echo \S+ \| )?uv ": "engines take 7 GB to install; tests/install runs the client's command",
    r"rollfleet (up |.*--watch)": "runs until it is stopped; `up` starts every real fleet of the suite",
    r"rollfleet drain ": "would stop the shared fleet's engine; tests/live drains one",
    r"python examples/trl_grpo\.py ": "downloads a model; tests/compat runs it on a tiny one",
    r"(import .*\n+)*ray\.init\(": "joins the fleet's Ray for good; tests/examples runs it in examples/colocated.py",
}
# Its examples run on the fleet of tests/compat, which has the OpenAI routes started already.
OPENAI_PAGE = "docs/existing-trainers.md"
_VERSIONS_NAMED = 3


def excuse(example):
    return next((pattern for pattern in NOT_RUN if re.match(pattern, example.text)), None)


def runnable(page):
    return [example for example in examples(page) if example.language in ("python", "sh") and not excuse(example)]


CLIENT_PAGES = [page for page in PAGES if runnable(page) and page != OPENAI_PAGE]


def run_examples(page, fleet, folder, monkeypatch):
    """Returns the names that the page's Python has made. The fleet must serve the tests' dense model."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ROLLFLEET_URL", fleet.url)
    monkeypatch.setenv("ROLLFLEET_TOKEN", fleet.token)
    with fleet.client() as client:
        names = _given(fleet)
        while client.status().version < _VERSIONS_NAMED:
            client.publish(names["model"])
        for example in runnable(page):
            if example.language == "sh":
                _run_command(example, folder)
            else:
                # An earlier block may have bound `fleet` to a client that it has closed.
                names["fleet"] = client
                exec(example.compiled(), names)
    return names


def _given(fleet):
    """What the pages leave to the reader."""
    chat = [{"role": "user", "content": "Hello"}]
    # So near the engines' max_model_len that every sample is short, whatever an example asks for.
    prompts = [[5] * 1016]
    return {
        "url": fleet.url,
        "token": fleet.token,
        "model": build_model("dense"),
        "prompts": prompts,
        "dataset": [prompts],
        "steps": 1,
        "chats": [chat],
        "sequences": [[5, 80, 300]],
        "train": lambda *_: None,
        "run_agent": lambda api: api.chat.completions.create(model="policy", messages=chat, max_tokens=4),
    }


def _run_command(example, folder):
    # By itself, curl succeeds whatever the reply's status.
    (folder / ".curlrc").write_text("fail-with-body\n")
    path = [Path(sys.executable).parent, installed("curl", ["curl", "jq"]), os.environ["PATH"]]
    environment = os.environ | {"PATH": os.pathsep.join(map(str, path)), "CURL_HOME": str(folder)}
    command = ["bash", "-o", "pipefail", "-c", example.text]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, f"{example}: {example.text}\n{run.stdout}{run.stderr}"
