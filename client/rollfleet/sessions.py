"""Sessions: an agent chats through one, and the trainer fetches the trajectory that it left."""

from typing import TYPE_CHECKING
from urllib.parse import quote

import msgspec

from rollfleet.results import Batch
from rollfleet.transport import Transport
from rollfleet.wire.sessions import SESSIONS_PATH, OpenSession, Segments, Session

if TYPE_CHECKING:
    import torch


class Trajectory(Segments):
    def to_tensors(self, pad_token_id: int = 0, device: "torch.device | str" = "cpu") -> Batch:
        """A row for each segment."""
        import torch

        shape = (len(self.segments), max((len(segment.mask) for segment in self.segments), default=0))
        ids, versions = torch.full(shape, pad_token_id), torch.full(shape, -1)
        attention, logprobs = torch.zeros(shape, dtype=torch.int64), torch.zeros(shape, dtype=torch.float32)
        for row, segment in enumerate(self.segments):
            used = slice(len(segment.mask))
            ids[row, used], attention[row, used] = torch.tensor(segment.token_ids), 1
            logprobs[row, used], versions[row, used] = torch.tensor(segment.logprobs), torch.tensor(segment.versions)
        tensors = (ids, attention, versions >= 0, logprobs, versions, torch.zeros(shape[0], dtype=torch.int64))
        return Batch(*(tensor.to(device) for tensor in tensors))


async def open_session(transport: Transport, ttl: float) -> Session:
    reply = await transport.request("POST", SESSIONS_PATH, msgspec.json.encode(OpenSession(ttl)))
    name = msgspec.json.decode(reply, type=Session).id
    # Behind a proxy, the gateway does not know how it is reached.
    return Session(name, transport.url + _path(name))


async def trajectory(transport: Transport, session: Session | str, close: bool) -> Trajectory:
    """Fetched first and closed after, so that a lost reply loses nothing."""
    path = _path(session if isinstance(session, str) else session.id)
    fetched = msgspec.json.decode(await transport.request("GET", path), type=Trajectory)
    if close:
        await transport.request("DELETE", path)
    return fetched


def _path(name: str) -> str:
    return f"{SESSIONS_PATH}/{quote(name, safe='')}"
