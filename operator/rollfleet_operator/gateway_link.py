"""The operator's line to one gateway."""

from dataclasses import dataclass

import aiohttp
import msgspec
from yarl import URL

from rollfleet.errors import UnavailableError
from rollfleet.wire.failure import error_from_reply
from rollfleet.wire.status import OPERATOR_HEADER, FleetStatus, Wanted
from rollfleet_operator.credentials import Tokens
from rollfleet_operator.decisions.pods import Pod
from rollfleet_operator.labels import GATEWAY

_TIMEOUT = aiohttp.ClientTimeout(total=5)


@dataclass(frozen=True)
class GatewayLink:
    """It goes to the pod, not the Service, so that the answer is from the gateway that the operator has looked at."""

    session: aiohttp.ClientSession
    pod: Pod
    tokens: Tokens

    async def want(self, wanted: Wanted) -> FleetStatus:
        (container,) = (found for found in self.pod.body["spec"]["containers"] if found["name"] == GATEWAY)
        port = container["ports"][0]["containerPort"]
        url = URL.build(scheme="http", host=self.pod.status["podIP"], port=port, path="/v1/fleet")
        headers = {
            "Authorization": f"Bearer {self.tokens.client}",
            OPERATOR_HEADER: self.tokens.ray,
            "Content-Type": "application/json",
        }
        try:
            async with self.session.put(
                url, data=msgspec.json.encode(wanted), headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as reply:
                content = await reply.read()
            if reply.status != 200:
                raise error_from_reply(reply.status, content)
            return msgspec.json.decode(content, type=FleetStatus)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise UnavailableError(f"Pod {self.pod.name} does not answer ({type(error).__name__}).") from error


def gist(report: FleetStatus) -> object:
    """What the operator acts on, without the counts that change with every sample."""
    engines = [(e.name, e.state, e.pods, e.failures, e.reason) for e in report.engines]
    return report.version, report.ready, report.problem, report.drained, engines
