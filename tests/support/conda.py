"""Installs programs from conda-forge into the virtual environment, with no conda and no root."""

import asyncio
import sys
from pathlib import Path

import rattler


def installed(name, packages):
    """The folder that holds the packages' programs."""
    root = Path(sys.prefix) / name
    receipt = root / "installed"
    if not receipt.exists() or receipt.read_text().split() != packages:
        asyncio.run(_install(root, packages))
        receipt.write_text("\n".join(packages))
    return root / "programs/bin"


async def _install(root, packages):
    gateway = rattler.Gateway(cache_dir=Path(sys.prefix) / "conda-index")
    records = await rattler.solve(["conda-forge"], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, root / "programs", cache_dir=root / "packages", show_progress=False)
