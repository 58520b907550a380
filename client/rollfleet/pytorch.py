"""PyTorch is not a dependency: a trainer brings its own build, and other users need none."""

from importlib.util import find_spec

from rollfleet.errors import RollfleetError


def require_torch(purpose: str) -> None:
    if not find_spec("torch"):
        raise RollfleetError(f"{purpose} needs PyTorch. Install it: pip install torch")
