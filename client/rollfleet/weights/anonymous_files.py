"""Files that live in memory and have no name, so that no killed process leaves one behind and /dev/shm sets no limit.

They come from the C library, since some builds of Python, such as conda's, lack `os.memfd_create` and its constants.
"""

import ctypes
import fcntl
import os

# From Linux's memfd.h and fcntl.h.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
_NO_MORE_SEALS, _NO_SHRINKING, _NO_GROWING = 1, 2, 4


def anonymous_file(label: str) -> int:
    """The descriptor of a new, empty file. `label` shows in /proc."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def seal_at_size(descriptor: int, size: int) -> None:
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _ADD_SEALS, _NO_SHRINKING | _NO_GROWING | _NO_MORE_SEALS)
