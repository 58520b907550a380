"""Installs Kubernetes' programs from conda-forge into the virtual environment, with no conda and no root."""

import asyncio
import sys
from pathlib import Path

import rattler

_PACKAGES = ["etcd=3.4.16", "kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "kubernetes-helm=4.2.0"]
_ROOT = Path(sys.prefix) / "kubernetes"


def programs() -> Path:
    """The folder that holds etcd, kube-apiserver, kubectl and helm."""
    receipt = _ROOT / "installed"
    if not receipt.exists() or receipt.read_text().split() != _PACKAGES:
        asyncio.run(_install())
        receipt.write_text("\n".join(_PACKAGES))
    return _ROOT / "programs/bin"


async def _install():
    gateway = rattler.Gateway(cache_dir=_ROOT / "index")
    records = await rattler.solve(["conda-forge"], _PACKAGES, gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, _ROOT / "programs", cache_dir=_ROOT / "packages", show_progress=False)


if __name__ == "__main__":
    print(programs())
