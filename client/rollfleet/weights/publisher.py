"""`publish`: scan on the caller's thread, then upload and commit in the background.

Every rank of a trainer takes the same steps, and they compare outcomes after each, so that all of them get the same
version or raise the same error. One publish ends before the next begins, since it may still need the snapshot.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from typing import Any, get_args

import torch

from rollfleet.errors import InvalidRequestError, StaleBaseError, WeightsError
from rollfleet.transport import Transport
from rollfleet.weights import api
from rollfleet.weights.adapter import pack_adapter
from rollfleet.weights.codec import reuse_freed_buffers
from rollfleet.weights.handover.sender import Sender
from rollfleet.weights.kernels.cpu import THREADS
from rollfleet.weights.pieces import Encoded, Piece
from rollfleet.weights.scan import Scan
from rollfleet.weights.snapshot import Placement, Snapshot
from rollfleet.weights.sources import Adapter, Source, Team, open_source, team_of
from rollfleet.weights.sources.together import by_all, by_first
from rollfleet.weights.upload import Upload
from rollfleet.wire.weights import MAX_WHOLE_BLOCK_BYTES, AdapterUpload, Served, Update, new_upload_name

_unfinished: set[Future[int]] = set()
# A script may end without closing its client. Plain `atexit` runs too late: thread pools take no more work by then.
threading._register_atexit(lambda: wait(list(_unfinished)))  # type: ignore[attr-defined]


class Publisher:
    def __init__(self, transport: Transport) -> None:
        reuse_freed_buffers()
        self._transport = transport
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="rollfleet-encode")
        self._snapshot = Snapshot()
        self._turn = threading.Lock()
        self._sender = Sender(transport)
        self._last: Future[int] | None = None

    def publish(self, weights: Any, snapshot: Placement = "auto", same_host: bool = False) -> Future[int]:
        """Returns once the trainer may change its weights.

        `snapshot` says where their copy is kept. With `same_host`, a process of the fleet keeps it and does the work.
        """
        if snapshot not in get_args(Placement):
            raise InvalidRequestError(f"snapshot must be one of {', '.join(get_args(Placement))}, not {snapshot!r}")
        with self._turn, torch.inference_mode(False), torch.no_grad():
            self._await_last()
            served, name = by_first(team_of(weights), lambda: (self._fetch_served(), new_upload_name()))
            specs = {spec.name: spec for spec in served.tensors}
            source = open_source(weights, specs, served.max_lora_rank is not None, served.config, shared=not same_host)
            upload = self._upload(name, source.team)
            if source.adapter:
                rest = self._begin_adapter(source.team, source.adapter, served, upload)
            elif same_host:
                self._snapshot = Snapshot()
                rest = self._sender.hand_over(source, snapshot)
            else:
                rest = self._begin_weights(source, served, upload, snapshot)
            self._last = _in_background(rest)
            return self._last

    def close(self) -> None:
        with self._turn:
            self._await_last()
            self._snapshot = Snapshot()
            self._sender.close()
            self._threads.shutdown()

    def _await_last(self) -> None:
        if self._last:
            wait([self._last])
            self._last = None

    def _fetch_served(self) -> Served:
        return self._transport.run(api.served(self._transport))

    def _upload(self, name: str, team: Team) -> Upload:
        return Upload(self._transport, self._threads, name, team.rank)

    def _begin_weights(self, source: Source, served: Served, upload: Upload, placement: Placement) -> Callable[[], int]:
        team = source.team
        last, self._snapshot = self._snapshot, Snapshot()
        scan = Scan(served, last, placement, team.size, upload.send)

        def read() -> tuple[dict[int, int], dict[str, int]]:
            with closing(source.tensors()) as tensors:  # type: ignore[type-var]
                for name, tensor in tensors:
                    scan.add(name, tensor)
            scan.finish()
            return scan.snapshot.digests, scan.tied_digests

        with upload.abandoned_on_error():
            digests = _whole_model(served, by_all(team, read))
        self._snapshot = scan.snapshot

        def send(upload: Upload, pieces: Iterable[Piece], base: int | None) -> int:
            with upload.abandoned_on_error():
                blocks = [block for part in by_all(team, lambda: upload.finish(pieces)) for block in part]
                return by_first(team, lambda: upload.commit(Update(base=base, digests=digests, blocks=blocks))).version

        def rest() -> int:
            with suppress(StaleBaseError):
                return send(upload, scan.uncompared(), served.version)
            # Someone else published meanwhile. Whole tensors need no base, so this cannot lose the race again.
            return send(self._upload(by_first(team, new_upload_name), team), scan.everything(), None)

        return rest

    def _begin_adapter(self, team: Team, adapter: Adapter, served: Served, upload: Upload) -> Callable[[], int]:
        file = b""

        def pack() -> None:
            nonlocal file
            file = pack_adapter(adapter.tensors, served)

        def send() -> int:
            def piece(start: int) -> Encoded:
                return Encoded(file[start : start + MAX_WHOLE_BLOCK_BYTES])

            with upload.abandoned_on_error():
                blocks = upload.finish(partial(piece, start) for start in range(0, len(file), MAX_WHOLE_BLOCK_BYTES))
                names, digest = [block.name for block in blocks], hashlib.sha256(file).hexdigest()
                sent = AdapterUpload(upload.name, adapter.config, names, len(file), digest)
                return upload.commit(Update(adapter=sent)).version

        by_first(team, pack)
        return lambda: by_first(team, send)


def _whole_model(served: Served, shares: list[tuple[dict[int, int], dict[str, int]]]) -> list[int]:
    """Every tensor's digest, once the ranks' shares are known to make up the model."""
    digests: dict[str, int] = {}
    for share, _ in shares:
        for place, digest in share.items():
            if (name := served.tensors[place].name) in digests:
                raise WeightsError(f"{name} was given by two ranks")
            digests[name] = digest
    if missing := [spec.name for spec in served.tensors if spec.name not in digests]:
        more = f", and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise WeightsError(f"tensors are missing: {', '.join(missing[:3])}{more}")
    for _, tied in shares:
        for name, digest in tied.items():
            if digest != digests[served.tied[name]]:
                raise WeightsError(f"{name} is tied to {served.tied[name]} in the served model, but has other values")
    return [digests[spec.name] for spec in served.tensors]


def _in_background(work: Callable[[], int]) -> Future[int]:
    outcome: Future[int] = Future()
    _unfinished.add(outcome)
    outcome.add_done_callback(_unfinished.discard)
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="rollfleet-publish", daemon=False).start()
    return outcome
