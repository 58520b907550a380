"""Where each generated file goes."""

from rollfleet.manifest.documents import dump_documents
from rollfleet_operator.definition.crd import custom_resource_definition
from rollfleet_operator.definition.manual import manifest_page


def generated_files() -> dict[str, str]:
    crd = "# Generated from client/rollfleet/manifest by `make generate`.\n"
    crd += dump_documents([custom_resource_definition()])
    return {
        "crds/rolloutclusters.yaml": crd,
        "charts/rollfleet/files/rolloutclusters.yaml": crd,
        "docs/manifest.md": manifest_page(),
    }
