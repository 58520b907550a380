"""What holds for every test."""

import logging

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def logging_left_alone():
    """A handler that outlives its test writes to a closed stream, and fails some later test in its place."""

    def handlers():
        return [handler for handler in logging.root.handlers if type(handler) is logging.StreamHandler]

    before = handlers()
    yield
    leaked = [handler for handler in handlers() if handler not in before and handler.stream.closed]
    for handler in leaked:
        logging.root.removeHandler(handler)
    assert not leaked, "this test configured the root logger; run that program in a process of its own"
