"""Turns a stored adapter back into the folder that PEFT would have saved."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from rollfleet.errors import WeightsError
from rollfleet.weights.sources.folder import ADAPTER_CONFIG, ADAPTER_FILE
from rollfleet.wire.weights import AdapterUpload


def write_adapter(adapter: AdapterUpload, fetch: Callable[[str, str], bytes], folder: Path) -> None:
    digest = hashlib.sha256()
    with (folder / ADAPTER_FILE).open("wb") as file:
        for name in adapter.blocks:
            payload = fetch(adapter.upload, name)
            digest.update(payload)
            file.write(payload)
    if digest.hexdigest() != adapter.sha256:
        raise WeightsError("the adapter does not match the trainer's digest")
    (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter.config, indent=2))
