"""Starts a receiver on a trainer's node. The gateway imports this, so torch is imported only in the actor."""

import asyncio
from typing import Any

import msgspec
import ray
from aiohttp import web
from ray.exceptions import ActorAlreadyExistsError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollfleet.errors import InvalidRequestError, UnavailableError
from rollfleet.weights.handover.protocol import ROUTE, Invitation, ReceiverWanted

# Each may hold a copy of the model.
MAX_RECEIVERS_PER_NODE = 4
START_S = 180.0


class ReceiverActor:
    def __init__(self) -> None:
        from rollfleet_runtime.handover import receiver

        self._receiver = receiver
        self._door = receiver.Door()

    def invitation(self) -> Invitation:
        return self._door.invitation

    def serve(self, url: str, token: str) -> None:
        try:
            self._receiver.receive_for_fleet(self._door.admit(), url, token)
        finally:
            ray.actor.exit_actor()


def handover_routes(url: str, token: str) -> list[web.RouteDef]:
    """`url` is how the fleet's nodes reach the gateway."""

    async def invite(request: web.Request) -> web.Response:
        try:
            wanted = msgspec.json.decode(await request.read(), type=ReceiverWanted)
        except msgspec.DecodeError as error:
            raise InvalidRequestError(f"not a request for a receiver: {error}") from error
        invited = await asyncio.to_thread(_start_receiver, wanted.hostname, url, token)
        try:
            invitation = await asyncio.wait_for(invited, START_S)
        except (RayError, TimeoutError) as error:
            raise UnavailableError(f"the receiver did not start: {error!r}") from error
        return web.Response(body=msgspec.json.encode(invitation), content_type="application/json")

    return [web.post(ROUTE, invite)]


def _start_receiver(hostname: str, url: str, token: str) -> Any:
    """Detached, so that it rides out a gateway's restart. It ends by itself when its trainer leaves or never comes."""
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeManagerHostname"] == hostname]
    if not nodes:
        raise InvalidRequestError(
            f"the trainer's host {hostname!r} is not one of the fleet's: publish without same_host"
        )
    for place in range(MAX_RECEIVERS_PER_NODE):
        try:
            actor: Any = (
                ray.remote(ReceiverActor)
                .options(
                    name=f"receiver-{nodes[0]}-{place}",
                    lifetime="detached",
                    num_cpus=0,
                    scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[0], soft=False),
                )
                .remote()
            )
        except ActorAlreadyExistsError:
            continue
        invited = actor.invitation.remote()
        actor.serve.remote(url, token)
        return invited
    raise InvalidRequestError(f"{MAX_RECEIVERS_PER_NODE} trainers already hand over on {hostname!r}: close a client")
