"""Disk use and a new engine's catch-up over 1,000 versions, through the real store, routes and publisher.

    python -m benchmarks.store_growth

The engines hold weights but run no model, so catch-up is timed without vLLM's start. A step takes a tenth of a second.
"""

import tempfile
import time
from pathlib import Path

from benchmarks.models import change, random_model
from tests.weights.bare import BareEngine, bare_fleet


def main():
    model = random_model("tiny", "cpu")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder / "model")
        with bare_fleet(folder / "model", folder) as fleet:
            publish = fleet.trainer()
            for version in range(1, 1001):
                change(model.parameters(), 0.01)
                publish(model)
                time.sleep(0.1)
                if version % 200 == 0:
                    engine, started = BareEngine(folder / "model"), time.monotonic()
                    fleet.add_engine(engine)
                    took = time.monotonic() - started
                    assert fleet.engines.pop().holds(model.state_dict())
                    stored = sum(file.stat().st_size for file in folder.glob("weights/**/*") if file.is_file())
                    print(
                        f"version {version}: the store is {stored / engine.catalog.nbytes:.1f} times the model;"
                        f" catch-up takes {engine.steps} steps, {1e3 * took:.0f} ms",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
