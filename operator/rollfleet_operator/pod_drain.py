"""An engine pod's preStop hook: holds back SIGTERM until the gateway has moved the pod's samples.

It tries once. A gateway that cannot be reached has no samples here, and a deleted fleet should go quickly.
"""

import asyncio
import os
import sys

import aiohttp


async def drain(url: str, token: str, pod: str) -> None:
    # The pod's grace period bounds the wait.
    timeout = aiohttp.ClientTimeout(sock_connect=3)
    async with aiohttp.ClientSession(timeout=timeout, headers={"Authorization": f"Bearer {token}"}) as session:
        await session.post(f"{url}/v1/pods/{pod}/drain")


if __name__ == "__main__":
    try:
        asyncio.run(
            drain(os.environ["ROLLFLEET_URL"], os.environ["ROLLFLEET_TOKEN"].strip(), os.environ["ROLLFLEET_POD"])
        )
    except aiohttp.ClientError as error:
        print(f"The gateway was not told: {error}", file=sys.stderr)
