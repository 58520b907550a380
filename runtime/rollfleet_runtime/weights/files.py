"""Files that appear whole or not at all, in a folder or at an fsspec URL. Every call blocks."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rollfleet.errors import StoreError

_PARTIAL = ".partial-"


class Files:
    def __init__(self, url: str) -> None:
        self.url = url
        with self._errors("open"):
            self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        self.folder = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None

    def read(self, name: str) -> bytes:
        with self._errors(f"read {name} from"):
            content: bytes = self._fs.cat_file(f"{self._root}/{name}")
        return content

    def create(self, name: str, content: bytes, replace: bool = False) -> bool:
        """Durable once it returns. False if the file was there already, and stays as it was."""
        path = f"{self._root}/{name}"
        with self._errors(f"write {name} to"), suppress(FileExistsError):
            if self.folder:
                _create_synced(Path(path), content, replace)
                return True
            try:
                self._fs.pipe_file(path, content, mode="overwrite" if replace else "create")
                return True
            except OSError:
                # Object stores do not agree on how to say that the name is taken.
                if replace or not self._fs.exists(path):
                    raise
        return False

    def sizes(self, folder: str) -> dict[str, int]:
        with self._errors(f"list {folder} in"), suppress(FileNotFoundError):
            listed = self._fs.ls(f"{self._root}/{folder}".rstrip("/"), detail=True)
            names = {PurePosixPath(item["name"]).name: item["size"] for item in listed}
            return {name: size for name, size in names.items() if not name.startswith(".")}
        return {}

    def delete(self, name: str) -> None:
        with self._errors(f"delete {name} from"), suppress(FileNotFoundError):
            self._fs.rm(f"{self._root}/{name}", recursive=True)

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each fsspec back end has errors of its own.
            raise StoreError(f"cannot {action} the weight store: {type(error).__name__}: {error}") from error


def _create_synced(path: Path, content: bytes, replace: bool) -> None:
    missing = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(prefix=_PARTIAL, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        (os.replace if replace else os.link)(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    for folder in [path.parent, *(made.parent for made in missing)]:
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
