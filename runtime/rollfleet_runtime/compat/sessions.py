"""The open sessions, and the tokens of their turns. No I/O.

A session is never dropped to make room: when memory is used up, new sessions and turns are refused.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from rollfleet.errors import NotFoundError, TooLargeError, UnavailableError
from rollfleet.wire.samples import Tokens
from rollfleet.wire.sessions import FinishReason, Segment, Turn

MAX_SESSIONS = 65_536
MAX_SESSION_BYTES = 16 * 2**20
MAX_TOTAL_BYTES = 256 * 2**20
# An agent with helpers keeps a few conversations going at once.
_RECENT_SEGMENTS = 4
_TURN_BYTES = 256
_SWEEP_S = 1.0


@dataclass(eq=False)
class _Segment:
    ids: bytes = b""
    turns: list[tuple[Turn, bytes, bytes]] = field(default_factory=list)
    """With their logprobs and versions."""

    def unpacked(self) -> Segment:
        ids = np.frombuffer(self.ids, "<i4")
        logprobs, versions = np.zeros(len(ids), "<f4"), np.full(len(ids), -1)
        for turn, turn_logprobs, turn_versions in self.turns:
            logprobs[turn.start : turn.end] = np.frombuffer(turn_logprobs, "<f4")
            versions[turn.start : turn.end] = np.frombuffer(turn_versions, "<i4")
        turns = [turn for turn, _, _ in self.turns]
        return Segment(ids.tolist(), (versions >= 0).tolist(), logprobs.tolist(), versions.tolist(), turns)


class Session:
    def __init__(self, name: str, ttl: float, now: float) -> None:
        self.name = name
        self.ttl = ttl
        self.last_used = now
        self.running = 0
        self.size = 0
        self._segments: list[_Segment] = []
        self._recent: list[_Segment] = []

    def histories(self) -> list[bytes]:
        return [segment.ids for segment in self._recent]

    def record(self, prompt_ids: bytes, tokens: Tokens, reason: FinishReason) -> None:
        """Extends the longest segment that the prompt begins with, or starts a new one."""
        if not tokens:
            return
        extended = (segment for segment in self._segments if prompt_ids.startswith(segment.ids))
        segment = max(extended, key=lambda segment: len(segment.ids), default=None)
        if segment is None:
            self._segments.append(segment := _Segment())
        self.size += len(prompt_ids) - len(segment.ids) + 3 * len(tokens.ids) + _TURN_BYTES
        start = len(prompt_ids) // 4
        segment.ids = prompt_ids + tokens.ids
        segment.turns.append((Turn(start, start + len(tokens), reason), tokens.logprobs, tokens.versions))
        self._recent = [segment, *(each for each in self._recent if each is not segment)][:_RECENT_SEGMENTS]

    def segments(self) -> list[Segment]:
        return [segment.unpacked() for segment in self._segments]


class Sessions:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._open: dict[str, Session] = {}
        self._size = 0
        self._swept = clock()

    def open(self, ttl: float) -> Session:
        self._sweep()
        if len(self._open) >= MAX_SESSIONS:
            raise UnavailableError(f"{MAX_SESSIONS} sessions are open, which is the limit. Close some.")
        session = Session(secrets.token_hex(16), ttl, self._clock())
        self._open[session.name] = session
        return session

    def get(self, name: str) -> Session:
        session = self._open.get(name)
        if session is None or self._has_expired(session):
            raise NotFoundError(
                f"There is no session {name!r}. It was closed, it expired, or the gateway has restarted since."
            )
        session.last_used = self._clock()
        return session

    def close(self, name: str) -> None:
        self._open.pop(name, None)

    @contextmanager
    def turn(self, name: str) -> Iterator[Session]:
        """The session does not expire while a turn runs."""
        self._sweep()
        session = self.get(name)
        if session.size >= MAX_SESSION_BYTES:
            raise TooLargeError(f"The session holds {MAX_SESSION_BYTES >> 20} MiB of tokens, which is its limit.")
        if self._size >= MAX_TOTAL_BYTES:
            raise UnavailableError(f"Sessions hold {MAX_TOTAL_BYTES >> 20} MiB of tokens, the limit. Close some.")
        session.running += 1
        try:
            yield session
        finally:
            session.running -= 1
            session.last_used = self._clock()

    def _has_expired(self, session: Session) -> bool:
        return not session.running and self._clock() - session.last_used > session.ttl

    def _sweep(self) -> None:
        if self._clock() - self._swept >= _SWEEP_S:
            self._swept = self._clock()
            self._open = {name: session for name, session in self._open.items() if not self._has_expired(session)}
            self._size = sum(session.size for session in self._open.values())
