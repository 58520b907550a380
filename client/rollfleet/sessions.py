"""Sessions: an agent chats through one, and the trainer fetches the trajectory that it left."""

# Without this, `inspect.signature` fails on the annotations that name torch.
from __future__ import annotations

from typing import TYPE_CHECKING, SupportsFloat
from urllib.parse import quote

import msgspec

from rollfleet.batches import FLOAT32, INT32, Batch, Row, as_array, pad_rows
from rollfleet.errors import InvalidRequestError
from rollfleet.transport import Transport
from rollfleet.wire.sessions import SESSIONS_PATH, OpenSession, Segments, Session

if TYPE_CHECKING:
    import torch


class Trajectory(Segments):
    def to_tensors(self, pad_token_id: int = 0, device: torch.device | str = "cpu") -> Batch:
        """A row for each segment."""
        rows = []
        for segment in self.segments:
            ids, versions = as_array(segment.token_ids, INT32), as_array(segment.versions, INT32)
            rows.append(Row(0, ids[:0], ids, as_array(segment.logprobs, FLOAT32), versions))
        return pad_rows(rows, pad_token_id, device)


async def open_session(transport: Transport, ttl: float) -> Session:
    if not isinstance(ttl, SupportsFloat):
        raise InvalidRequestError(f"ttl must be a number of seconds, not {ttl!r}.")
    name = (await transport.fetch(Session, "POST", SESSIONS_PATH, msgspec.json.encode(OpenSession(float(ttl))))).id
    # Behind a proxy, the gateway does not know how it is reached.
    return Session(name, transport.url + _path(name))


async def trajectory(transport: Transport, session: Session | str, close: bool) -> Trajectory:
    """Fetched first and closed after, so that a lost reply loses nothing."""
    path = _path(session.id if isinstance(session, Session) else str(session))
    fetched = await transport.fetch(Trajectory, "GET", path)
    if close:
        await transport.request("DELETE", path)
    return fetched


def _path(name: str) -> str:
    return f"{SESSIONS_PATH}/{quote(name, safe='')}"
