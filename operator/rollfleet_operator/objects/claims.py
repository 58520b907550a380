"""The volumes that the operator claims: the weight store and the model cache."""

from rollfleet.manifest.spec import Volume
from rollfleet_operator.objects.fleet import Fleet, Object


def claims(fleet: Fleet) -> list[Object]:
    store, cache = fleet.spec.weight_store, fleet.spec.model_cache
    made = []
    if fleet.weights_claim and not store.existing_claim:
        # It may hold the only copy of trained weights, so it outlives the fleet unless told otherwise.
        made.append(_claim(fleet, fleet.weights_claim, store, "ReadWriteOnce", owned=store.when_deleted == "Delete"))
    if cache and fleet.models_claim and not cache.existing_claim:
        made.append(_claim(fleet, fleet.models_claim, cache, "ReadWriteMany", owned=True))
    return made


def _claim(fleet: Fleet, name: str, volume: Volume, access: str, *, owned: bool) -> Object:
    spec: Object = {"accessModes": [access], "resources": {"requests": {"storage": volume.size}}}
    if volume.storage_class_name:
        spec["storageClassName"] = volume.storage_class_name
    return fleet.new_object("v1", "PersistentVolumeClaim", name, owned=owned, spec=spec)
