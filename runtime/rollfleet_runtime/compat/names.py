"""What clients call the fleet's models: pools, and the adapters that were loaded by name.

The policy has one set of weights, so an adapter's name is another name for the policy. It stays one while later
adapters differ from it only in a trailing number, as a trainer's steps do. Loading any other adapter retires it, since
a request that names it would get an unrelated model.
"""

import string
from collections.abc import Mapping
from pathlib import Path

import msgspec

from rollfleet.errors import NotFoundError, StoreError
from rollfleet.manifest import POLICY, PoolSpec
from rollfleet_runtime.weights.files import Files

MAX_ADAPTER_NAMES = 1024


class Names:
    def __init__(self, file: Path) -> None:
        """Adapters' names are kept in `file`: a trainer never loads one again after a gateway has restarted."""
        self._file = file
        try:
            self.adapters = msgspec.json.decode(file.read_bytes(), type=dict[str, str]) if file.exists() else {}
        except (OSError, msgspec.DecodeError) as error:
            raise StoreError(f"cannot read the adapters' names from {file}: {error}") from error

    def listed(self, pools: Mapping[str, PoolSpec]) -> dict[str, PoolSpec]:
        """The names that /v1/models gives. Stock clients take the first."""
        policy = pools[POLICY]
        others = {name: pool for name, pool in pools.items() if name != POLICY}
        return dict.fromkeys([*_served_names(policy), *self.adapters], policy) | others

    def of_pools(self, pools: Mapping[str, PoolSpec]) -> dict[str, PoolSpec]:
        """A pool answers to its own name, and to its model's unless an earlier pool does."""
        return {name: pool for pool in reversed([*pools.values()]) for name in _served_names(pool)} | dict(pools)

    def resolve(self, name: str | None, pools: Mapping[str, PoolSpec]) -> tuple[str, PoolSpec]:
        name = name or _served_names(pools[POLICY])[0]
        if pool := self.of_pools(pools).get(POLICY if name in self.adapters else name):
            return name, pool
        raise NotFoundError(f"The model `{name}` does not exist. The models are: {', '.join(self.listed(pools))}.")

    def add(self, name: str, folder: str) -> None:
        series = name.rstrip(string.digits)
        kept = [each for each in self.adapters.items() if each[0].rstrip(string.digits) == series and each[0] != name]
        self._save(dict([*kept, (name, folder)][-MAX_ADAPTER_NAMES:]))

    def remove(self, name: str) -> None:
        if name not in self.adapters:
            raise NotFoundError(f"The adapter `{name}` is not loaded.")
        self._save({other: folder for other, folder in self.adapters.items() if other != name})

    def _save(self, adapters: dict[str, str]) -> None:
        Files(str(self._file.parent)).create(self._file.name, msgspec.json.encode(adapters), replace=True)
        self.adapters = adapters


def _served_names(pool: PoolSpec) -> list[str]:
    names = pool.engine_args.get("served_model_name") or pool.model
    return [str(name) for name in names] if isinstance(names, list) else [str(names)]
