"""The HTTP server in front of a fleet. It imports neither torch nor vLLM."""

import gc

# The exit code for a failure that starting again would not cure.
REFUSED_EXIT_CODE = 3


def tune_garbage_collector() -> None:
    """With many samples in flight, the default thresholds spend more on collection than on routing."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
