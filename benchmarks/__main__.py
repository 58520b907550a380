"""Runs the commands that docs/benchmarks.md gives for its figures, but for those that need a GPU or a cluster."""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
NEED_A_CLUSTER = {"node_loss"}


def documented():
    """Each benchmark's name and arguments, as often as the page gives it."""
    sections = re.split(r"^(?=## )", (ROOT / "docs/benchmarks.md").read_text(), flags=re.MULTILINE)
    for section in sections:
        if not re.search(r"\((GPU|cluster)\)", section.partition("\n")[0]):
            for name, arguments in re.findall(r"`python\s+-m\s+benchmarks\.(\w+)([^`]*)`", section):
                if name not in NEED_A_CLUSTER:
                    yield name, shlex.split(arguments)


def main():
    runs = list(documented())
    names = list(dict.fromkeys(name for name, _ in runs))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", default=names, help=f"Default: all of {', '.join(names)}")
    only = parser.parse_args().only
    if unknown := set(only) - set(names):
        parser.error(f"{min(unknown)} is not one of: {', '.join(names)}")
    failed = []
    for name, arguments in runs:
        if name in only:
            command = ["-m", f"benchmarks.{name}", *arguments]
            print(f"\n$ python {shlex.join(command)}", flush=True)
            if subprocess.run([sys.executable, *command], cwd=ROOT).returncode:
                failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
