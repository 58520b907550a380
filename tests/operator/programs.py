"""Kubernetes' programs, for tests."""

from pathlib import Path

from tests.support.conda import installed

_PACKAGES = ["etcd=3.4.16", "kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "kubernetes-helm=4.2.0"]


def programs() -> Path:
    """The folder that holds etcd, kube-apiserver, kubectl and helm."""
    return installed("kubernetes", _PACKAGES)


if __name__ == "__main__":
    print(programs())
