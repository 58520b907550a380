"""The one LoRA slot of a rank. Every sample uses it; before any adapter is published, it holds zeros."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from vllm.lora.request import LoRARequest

from rollfleet.errors import WeightsError
from rollfleet.weights.adapter import check_factors
from rollfleet.weights.sources.folder import ADAPTER_FILE
from rollfleet.wire.weights import AdapterUpload, Catalog
from rollfleet_runtime.engine.weights.messages import ADAPTER_ID, ADAPTER_NAME
from rollfleet_runtime.weights.adapter_files import write_adapter


class AdapterSlot:
    def __init__(self, lora_manager: Any, catalog: Catalog) -> None:
        self._loader = lora_manager
        self._slots = lora_manager._adapter_manager
        self._catalog = catalog
        self._zeros = self._slots.create_dummy_lora(ADAPTER_ID, 1, lora_manager.embedding_modules)
        self._slots._create_merged_loras_inplace(self._zeros)
        self.install(None)

    def load(self, adapter: AdapterUpload, fetch: Callable[[str, str], bytes]) -> Any:
        """Reads and checks an adapter on the host. It does not touch the slot."""
        with tempfile.TemporaryDirectory(prefix="rollfleet-adapter-") as folder:
            write_adapter(adapter, fetch, Path(folder))
            try:
                with safe_open(Path(folder, ADAPTER_FILE), "pt") as file:
                    shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
                check_factors(shapes, self._catalog, self._loader.lora_config.max_lora_rank)
                loaded = self._loader._load_adapter(LoRARequest(ADAPTER_NAME, ADAPTER_ID, folder))
                self._slots._create_merged_loras_inplace(loaded)
            except WeightsError, MemoryError, OSError:
                raise
            except Exception as error:
                raise WeightsError(f"vLLM refuses the adapter: {error}".replace(folder, "it")) from error
        return loaded

    def unmatched(self, loaded: Any) -> list[str]:
        return sorted(loaded.loras.keys() - self._slots.modules.keys())

    def install(self, loaded: Any | None) -> None:
        self._installed = loaded or self._zeros
        self.reinstall()

    def reinstall(self) -> None:
        self._slots.remove_adapter(ADAPTER_ID)
        self._slots._registered_adapters[ADAPTER_ID] = self._installed
        self._slots.activate_adapter(ADAPTER_ID)
