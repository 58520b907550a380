"""A vLLM worker extension. After SIGUSR1 its rank burns CPU and never ends its step, as when a GPU is stuck."""

import signal


def _spin(*_):
    while True:
        pass


class Spins:
    signal.signal(signal.SIGUSR1, _spin)
