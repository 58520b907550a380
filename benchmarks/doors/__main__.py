"""What each way into a fleet costs its caller, on small, usual and tenfold inputs, beside a peer or a floor.

    python -m benchmarks.doors [sampling] [tensors] [commands]

The gateway and the clients are real. The engines run no model and answer at once, so all of the time is Rollfleet's.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.doors import commands, sampling, tensors
from benchmarks.modelless_fleet import modelless_fleet

PARTS = {"sampling": sampling, "tensors": tensors, "commands": commands}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS), help=", ".join(PARTS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    print(f"{os.cpu_count()} cores. Median ms, and in brackets the caller's own CPU.")
    with tempfile.TemporaryDirectory(prefix="doors-") as name:
        checkpoint = sampling.tokenizer_checkpoint(Path(name))
        with modelless_fleet(engines=16, in_flight=4096, checkpoint=checkpoint) as (_, url):
            for part in parts:
                PARTS[part].run(url)


if __name__ == "__main__":
    main()
