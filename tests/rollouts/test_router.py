import msgspec

from rollfleet.wire.samples import Tokens
from rollfleet.wire.sampling import Sampling
from rollfleet_runtime.link.messages import Done, HandedBack, Progress, Recall
from rollfleet_runtime.rollouts.router import Router
from rollfleet_runtime.rollouts.work import Group, Lane


class Pool:
    def __init__(self, engines, max_num_seqs=64, **options):
        self.router = Router(**options)
        self.orders = [[] for _ in range(engines)]
        self.lanes = [Lane(max_num_seqs, orders.append) for orders in self.orders]
        self.ended = []
        for lane in self.lanes:
            self.router.open(lane, 0)

    def submit(self, count=1, session=None, **sampling):
        groups = [Group(0, b"", Sampling(**sampling), self._end, session=session) for _ in range(count)]
        self.router.submit(groups)
        return groups

    def finish(self, engine, count=None):
        lane = self.lanes[engine]
        self.router.receive(lane, [Done(ticket, msgspec.Raw(b"\xc0")) for ticket in list(lane.running)[:count]])

    def answer_recalls(self):
        for lane, orders in zip(self.lanes, self.orders, strict=True):
            if orders and isinstance(orders[-1], Recall):
                self.router.receive(lane, [HandedBack(ticket, tokens(1)) for ticket in orders.pop().tickets])

    @property
    def loads(self):
        return [len(lane.running) for lane in self.lanes]

    def _end(self, group, failure):
        self.ended.append((group, failure))


def tokens(count, version=0):
    return Tokens(bytes(4 * count), bytes(4 * count), version.to_bytes(4, "little") * count)


def test_groups_stay_whole_and_load_stays_even():
    pool = Pool(4)
    groups = pool.submit(8, n=8)
    assert pool.loads == [16] * 4
    assert all(len({sample.lane for sample in group.samples}) == 1 for group in groups)


def test_a_group_is_split_rather_than_leave_engines_idle():
    pool = Pool(4)
    pool.submit(n=8)
    assert pool.loads == [2] * 4


def test_work_waits_in_the_gateway_for_whichever_engine_has_room():
    pool = Pool(2, max_num_seqs=4)
    pool.submit(20)
    assert (pool.loads, pool.router.waiting) == ([5, 5], 10)
    pool.finish(1)
    assert (pool.loads, pool.router.waiting) == ([5, 5], 5)


def test_a_group_above_max_num_seqs_ends_once_when_all_of_it_has():
    pool = Pool(1, max_num_seqs=4)
    (group,) = pool.submit(n=50)
    while pool.loads[0]:
        assert (pool.ended, pool.loads[0] <= 10) == ([], True)
        pool.finish(0)
    assert (pool.ended, sorted(group.completions)) == ([(group, None)], list(range(50)))


def test_a_session_returns_to_its_engine_until_that_is_overloaded():
    pool = Pool(2)
    for _ in range(10):
        pool.submit(session="agent")
    assert pool.loads == [10, 0]
    for _ in range(40):
        pool.submit(session="agent")
    assert min(pool.loads) > 10


def test_a_chunk_stays_with_its_cache_unless_moving_pays():
    pool = Pool(2, tokens_per_chunk=4)
    pool.submit(80)
    for finished, expected in ((5, [40, 35]), (30, [39, 6])):
        pool.finish(1, finished)
        pool.router.receive(pool.lanes[0], [HandedBack(next(iter(pool.lanes[0].running)), tokens(4))])
        assert pool.loads == expected


def test_work_moves_to_an_engine_that_has_gone_idle_and_then_settles():
    pool = Pool(2)
    pool.submit(4, n=8)
    pool.finish(1)
    for _ in range(3):
        pool.router.rebalance()
        pool.answer_recalls()
        assert pool.loads == [8, 8]


def test_a_lost_engines_samples_go_on_from_their_records_or_restart_if_they_cannot_move():
    pool = Pool(1)
    pool.submit()
    pool.submit(seed=1)
    lost = pool.lanes[0]
    for count in (3, 2):
        pool.router.receive(lost, [Progress(msgspec.msgpack.encode(dict.fromkeys(lost.running, tokens(count))), False)])
    pool.router.lose(lost, "killed")
    orders = []
    pool.router.open(Lane(64, orders.append), 0)
    assert [run.legs[0].prefix for run in orders] == [tokens(5), None]


def test_a_sample_never_moves_to_an_engine_with_older_weights():
    pool = Pool(2)
    pool.submit()
    pool.router.drain(pool.lanes[0])
    pool.router.receive(pool.lanes[0], [HandedBack(next(iter(pool.lanes[0].running)), tokens(1, version=1))])
    assert pool.loads == [0, 0]
    pool.router.open(pool.lanes[1], 1)
    assert pool.loads == [0, 1]


def test_a_request_that_kills_engines_fails_alone():
    pool = Pool(0)
    groups = pool.submit(5)
    poison, deaths = groups[2], 0
    lane = None
    while len(pool.ended) < 5:
        if lane is None:
            pool.router.open(lane := Lane(64, [].append), 0)
        if any(sample.group is poison for sample in lane.running.values()):
            pool.router.lose(lane, "out of memory")
            lane, deaths = None, deaths + 1
        else:
            pool.router.receive(lane, [Done(ticket, msgspec.Raw(b"\xc0")) for ticket in lane.running])
    ((failed, failure),) = [(group, failure) for group, failure in pool.ended if failure]
    assert (failed, deaths, "out of memory" in failure.message) == (poison, 4, True)


def lose_an_engine_after(pool, count):
    pool.router.open(lane := Lane(64, [].append), 0)
    records = msgspec.msgpack.encode({ticket: tokens(count) for ticket in lane.running})
    pool.router.receive(lane, [Progress(records, True)])
    pool.router.lose(lane, "killed")


def test_a_group_that_starts_again_is_not_blamed_for_losses_on_its_way_back():
    pool = Pool(0)
    (group,) = pool.submit(seed=1)
    for count in (300, 100, 200, 50, 250, 10):
        lose_an_engine_after(pool, count)
    pool.router.open(lane := Lane(64, [].append), 0)
    pool.router.receive(lane, [Done(ticket, msgspec.Raw(b"\xc0")) for ticket in lane.running])
    assert pool.ended == [(group, None)]


def test_a_group_that_starts_again_and_always_kills_its_engine_still_fails():
    pool = Pool(0)
    pool.submit(seed=1)
    for count in [300] + [299] * 15:
        assert not pool.ended
        lose_an_engine_after(pool, count)
    assert "16 engines" in pool.ended[0][1].message


def test_nothing_is_sent_while_any_hold_lasts():
    pool = Pool(1)
    pool.router.hold("paused")
    pool.router.hold("asleep")
    pool.submit()
    pool.router.release("paused")
    assert pool.loads == [0]
    pool.router.release("asleep")
    assert pool.loads == [1]
