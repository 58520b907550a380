"""Under `make test` two processes take a folder at a time, since a folder's tests share their fleets."""

import os

import pytest

# Threads that spin while they wait would take the other process's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

SLOWEST_FIRST = ["weights", "live", "compat", "examples", "operator"]


def folder(item):
    return item.path.parent.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(folder(item)))
    items.sort(key=lambda item: [*SLOWEST_FIRST, folder(item)].index(folder(item)))
