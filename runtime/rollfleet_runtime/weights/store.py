"""The weight store's records on its files. Every call blocks."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import msgspec

from rollfleet.errors import StoreError
from rollfleet_runtime.weights.files import Files
from rollfleet_runtime.weights.records import FORMAT, MANIFEST, Entry, Identity, Manifest

Shelf = Literal["versions", "snapshots"]

_IDENTITY = "store.json"
_READERS = 16


class _Format(msgspec.Struct):
    format: int


class Store:
    def __init__(self, url: str) -> None:
        self.files = Files(url)

    def identity(self) -> Identity | None:
        """None for a new store."""
        present = self.files.sizes("")
        if _IDENTITY not in present:
            # Clean-up would delete from these, and they may be someone else's.
            if taken := present.keys() & {"versions", "snapshots", "uploads"}:
                raise StoreError(f"the weight store's folder has {min(taken)}/ but no {_IDENTITY}: use an empty one")
            return None
        if (found := self._read(_IDENTITY, _Format).format) != FORMAT:
            raise StoreError(f"the weight store has format {found}, and this release reads format {FORMAT}")
        return self._read(_IDENTITY, Identity)

    def set_identity(self, identity: Identity, replace: bool = False) -> None:
        self._create(_IDENTITY, identity, replace)

    def entries(self, shelf: Shelf) -> list[Entry]:
        names = sorted(name for name in self.files.sizes(shelf) if name.endswith(".json"))
        with ThreadPoolExecutor(_READERS) as threads:
            return list(threads.map(lambda name: self._read(f"{shelf}/{name}", Entry), names))

    def add_entry(self, shelf: Shelf, entry: Entry) -> None:
        self._create(_entry_file(shelf, entry), entry)

    def delete_entry(self, shelf: Shelf, entry: Entry) -> None:
        self.files.delete(_entry_file(shelf, entry))

    def withdraw(self, entry: Entry) -> None:
        """Deletes this version's entry if it is there, and never another writer's."""
        name = _entry_file("versions", entry)
        if name.partition("/")[2] in self.files.sizes("versions") and self._read(name, Entry) == entry:
            self.files.delete(name)

    def manifest(self, upload: str) -> Manifest:
        return self._read(f"uploads/{upload}/{MANIFEST}", Manifest)

    def set_manifest(self, upload: str, manifest: Manifest) -> None:
        self._create(f"uploads/{upload}/{MANIFEST}", manifest, replace=True)

    def block(self, upload: str, name: str) -> bytes:
        return self.files.read(f"uploads/{upload}/{name}")

    def block_path(self, upload: str, name: str) -> Path | None:
        """None unless the store is a local folder."""
        return self.files.folder and self.files.folder / "uploads" / upload / name

    def add_block(self, upload: str, name: str, payload: bytes) -> bool:
        """A block is never overwritten, so what was verified is what stays."""
        return self.files.create(f"uploads/{upload}/{name}", payload)

    def block_sizes(self, upload: str) -> dict[str, int]:
        return self.files.sizes(f"uploads/{upload}")

    def uploads(self) -> list[str]:
        return list(self.files.sizes("uploads"))

    def delete_upload(self, upload: str) -> None:
        self.files.delete(f"uploads/{upload}")

    def _read[T](self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.files.read(name), type=kind)
        except msgspec.DecodeError as error:
            raise StoreError(f"{name} in the weight store is damaged: {error}") from error

    def _create(self, name: str, record: msgspec.Struct, replace: bool = False) -> None:
        content = msgspec.json.encode(record)
        # An object store's client may repeat a write whose reply was lost.
        if not self.files.create(name, content, replace) and self.files.read(name) != content:
            raise StoreError(f"{name} already exists in the weight store: is another fleet writing to it?")


def _entry_file(shelf: Shelf, entry: Entry) -> str:
    return f"{shelf}/{entry.version:012}.json"
