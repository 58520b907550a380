"""Keeps the folders that clients name inside `sharedPaths`."""

import os
from collections.abc import Sequence
from pathlib import Path

from rollfleet.errors import InvalidRequestError, NotFoundError


def shared_folder(named: str, shared_paths: Sequence[str]) -> Path:
    """The real path of `named`. Neither it nor any link in it leads out of `shared_paths`."""
    roots = [os.path.realpath(root) for root in shared_paths]

    def is_shared(path: str | Path) -> bool:
        return any(Path(os.path.realpath(path)).is_relative_to(root) for root in roots)

    if "\0" in named or not Path(named).is_absolute() or not is_shared(named):
        allowed = ", ".join(shared_paths) or "none are set"
        raise InvalidRequestError(f"{named!r} is not an absolute path inside the manifest's sharedPaths ({allowed}).")
    folder = Path(os.path.realpath(named))
    try:
        if not folder.is_dir():
            raise NotFoundError(f"The gateway sees no folder {named}. Is it on a volume that the gateway mounts?")
        for entry in folder.rglob("*"):
            # Reading a pipe would never end, and a linked folder would hide its own links.
            if not (is_shared(entry) and (entry.is_file() or (entry.is_dir() and not entry.is_symlink()))):
                raise InvalidRequestError(f"{entry} is not a plain file inside the manifest's sharedPaths.")
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {named}: {error.strerror}") from error
    return folder
