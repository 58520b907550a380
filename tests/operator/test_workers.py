"""When passes run, on a fake clock."""

import asyncio

import pytest

from rollfleet_operator.reconcile import Outcome
from rollfleet_operator.workers import Workers

KEY = ("namespace", "fleet")

pytestmark = pytest.mark.looptime


async def pass_times(seconds, outcome, events=()):
    loop, times = asyncio.get_running_loop(), []
    start = loop.time()

    async def reconciler(_key, _last):
        times.append(round(loop.time() - start, 1))
        return outcome(), {"own write"}

    workers = Workers(reconciler)
    for delay, version in [(0, "created"), *events]:
        loop.call_later(delay, workers.notify, KEY, version)
    await asyncio.sleep(seconds)
    await workers.close()
    return times


async def test_a_silent_watch_delays_a_change_by_a_minute_at_most():
    assert await pass_times(130, Outcome) == [0, 60.2, 120.4]


async def test_a_burst_is_one_pass_and_an_echo_is_none():
    assert await pass_times(30, Outcome, [(0.05, "a"), (0.1, "b"), (5, "own write"), (9, "c")]) == [0, 0.2, 9]


async def test_a_gateway_with_news_wakes_its_fleet():
    answers = iter([False, False, True, False])

    async def changed():
        return next(answers)

    assert await pass_times(9, lambda: Outcome(gateway_changed=changed)) == [0, 6.2]


async def test_failures_back_off_and_are_never_given_up():
    def fail():
        raise OSError

    times = await pass_times(200, fail)
    assert times[:4] == [0, 0.2, 0.6, 1.4]
    assert times[-1] - times[-2] == pytest.approx(30)


async def test_a_deleted_fleet_is_forgotten_until_it_comes_back():
    assert await pass_times(500, lambda: None, [(400, "again")]) == [0, 400]
