import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
from PIL import Image, ImageColor

from examples.demo.plot import STATE_COLOURS
from examples.grpo import reward


def test_the_reward_is_for_counting_from_the_start():
    assert reward(7, "8, 9, 0, 1, 2, 3, 4, 5") == 1
    assert reward(7, "I cannot count") == 0
    assert reward(7, "12345678") < reward(7, "89898989") < reward(7, "8901")


def test_the_demo_learns_and_leaves_nothing_running(tmp_path):
    demo = subprocess.run(
        [sys.executable, "-m", "examples.demo", "--steps", "150", "--plot", tmp_path / "demo.png"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"STARTED_BY": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    first, last = map(float, re.search(r"Mean reward: ([\d.]+) in the first \d+ steps, ([\d.]+)", demo.stdout).groups())
    assert last > 2 * first
    colours = {colour for _, colour in Image.open(tmp_path / "demo.png").convert("RGB").getcolors(2**24)}
    assert {ImageColor.getrgb(STATE_COLOURS["starting"]), ImageColor.getrgb("#2ca02c")} < colours
    started = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("STARTED_BY") == str(tmp_path)
    ]
    assert psutil.wait_procs(started, timeout=10)[1] == []
