"""The calls about weights that need no torch."""

import asyncio
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO, cast

import aiohttp

from rollfleet.errors import InvalidRequestError, StoreError, UnavailableError
from rollfleet.transport import Transport
from rollfleet.weights.progress import TransferProgress
from rollfleet.wire.weights import Published, Served, TensorSpec, new_upload_name

_CHUNK = 1 << 20


async def served(transport: Transport) -> Served:
    return await transport.fetch(Served, "GET", "/v1/weights")


async def tensors(transport: Transport) -> list[TensorSpec]:
    return (await served(transport)).tensors


async def rollback(transport: Transport, version: int) -> int:
    # The name lets the gateway tell a retry from a second rollback.
    path = f"/v1/weights/versions/{_checked(version)}/rollback/{new_upload_name()}"
    return (await transport.fetch(Published, "POST", path)).version


async def export(transport: Transport, version: int, folder: str | os.PathLike[str]) -> None:
    """Files appear in the folder only once all have arrived."""
    folder = Path(folder).absolute()
    path = f"/v1/weights/versions/{_checked(version)}/checkpoint"
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InvalidRequestError(f"{folder} already exists and is not an empty folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
        size = (await served(transport)).nbytes
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:
            files = Path(scratch, "files")
            async with transport.stream("GET", path) as response:
                try:
                    await asyncio.to_thread(_unpack, transport, response.content, files, size)
                except aiohttp.ClientPayloadError as error:
                    raise UnavailableError("The export was cut off. The gateway's log has the cause.") from error
            folder.mkdir(exist_ok=True)
            for file in files.iterdir():
                shutil.move(file, folder)
    except (OSError, tarfile.TarError) as error:
        raise StoreError(f"cannot export to {folder}: {error!r}") from error


def _unpack(transport: Transport, body: aiohttp.StreamReader, folder: Path, size: int) -> None:
    with TransferProgress("Exporting weights", size) as progress:

        def read(count: int) -> bytes:
            chunk = transport.run(asyncio.wait_for(body.read(count), transport.timeout))
            progress.advance(len(chunk))
            return chunk

        with tarfile.open(fileobj=cast(IO[bytes], SimpleNamespace(read=read)), mode="r|", bufsize=_CHUNK) as archive:
            archive.copybufsize = _CHUNK  # type: ignore[attr-defined]
            archive.extractall(folder, filter="data")
        # An archive that was cut between two files looks whole. Its reply does not.
        while read(_CHUNK):
            pass


def _checked(version: int) -> int:
    if type(version) is not int or version < 0:
        raise InvalidRequestError(f"a version is a whole number from 0 up, not {version!r}")
    return version
