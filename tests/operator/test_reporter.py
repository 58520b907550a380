"""The Events that a change of status gives."""

from unittest.mock import AsyncMock

import pytest

from rollfleet_operator.reporter import Reporter
from tests.operator.kubectl import manifest
from tests.operator.samples import NOW, engine, report
from tests.operator.test_status import BOTH, FLEET, PODS, status


@pytest.mark.parametrize(("version", "events"), [(4, []), (0, [("Warning", "VersionsLost")])])
async def test_a_fleet_never_goes_back_to_an_earlier_version_silently(version, events):
    before = status(FLEET, PODS, BOTH)
    cluster = manifest() | {"metadata": {"name": "a", "namespace": "b", "uid": "c"}, "status": before.model_dump()}
    api = AsyncMock()
    after = status(FLEET, PODS, report(engine("a"), engine("b"), version=version), before)
    await Reporter(api, cluster, NOW).status(after)
    assert [(call.args[0]["type"], call.args[0]["reason"]) for call in api.create.await_args_list] == events
