"""Importing torch and vLLM is most of a start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Modules stay for good, yet the garbage collector would spend over a quarter of the time searching them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
