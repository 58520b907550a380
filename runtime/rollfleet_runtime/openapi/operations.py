"""A line for each route, by section. Paths are as they are registered, without their parameters' patterns."""

from typing import Annotated, Any

from msgspec import Meta

from rollfleet.results import Group
from rollfleet.weights.handover.protocol import Invitation, ReceiverWanted
from rollfleet.wire.sessions import OpenSession, Segments, Session
from rollfleet.wire.status import OPERATOR_HEADER, FleetStatus, Wanted
from rollfleet.wire.weights import Count, Name, Published, Served, Update
from rollfleet_runtime.compat.control_routes import PauseQuery, ResetQuery
from rollfleet_runtime.compat.folder_routes import LoadAdapter, UnloadAdapter, UpdateWeights
from rollfleet_runtime.compat.information_routes import FormatQuery, WorldSizeQuery
from rollfleet_runtime.gateway.generate_route import Generate
from rollfleet_runtime.gateway.monitoring_routes import ProfileQuery
from rollfleet_runtime.nccl.messages import Finish, Init
from rollfleet_runtime.openapi.operation import Operation, Raw, fields
from rollfleet_runtime.sleep.routes import PoolQuery, SleepQuery, WakeQuery

# Any other parameter in a path is a string.
PATH_PARAMETERS: dict[str, Any] = {"upload": Name, "block": Name, "version": Count}

_TEXT = Raw("text/plain")
_BYTES = Raw("application/octet-stream")
# vLLM's types are not at hand: the gateway does not import it.
_STOCK = Annotated[dict[str, Any], Meta(description="As on the same route of vLLM's server.")]
_MESSAGE = fields("Message", message=str)
_PAUSE_STATE = fields("PauseState", status=str)


def _stock(summary: str, streams: bool = False) -> Operation:
    return Operation(summary, body=_STOCK, reply=_STOCK, streams=streams)


_SAMPLING = {
    "POST /v1/generate": Operation(
        "Sample a group for each prompt.", body=Generate, reply=fields("Generated", groups=list[Group])
    ),
    "GET /v1/samples": Operation("The WebSocket that the Python client samples through, in MessagePack.", status=101),
}

_FLEET = {
    "GET /healthz": Operation("Whether the gateway runs.", reply=_TEXT),
    "GET /readyz": Operation("Whether the policy pool can sample.", reply=_TEXT),
    "GET /openapi.json": Operation("This document.", reply=dict[str, Any]),
    "GET /metrics": Operation("Metrics, in Prometheus's text format.", reply=_TEXT),
    "GET /v1/status": Operation("The version, the engines and the pools.", reply=FleetStatus),
    "PUT /v1/fleet": Operation(
        f"Change the pools. It also needs the operator's token, in {OPERATOR_HEADER}.",
        body=Wanted,
        reply=FleetStatus,
    ),
    "POST /v1/engines/{name}/drain": Operation(
        "Move an engine's samples elsewhere, and replace it.", reply=FleetStatus
    ),
    "POST /v1/engines/{name}/profile": Operation(
        "Trace an engine's next steps. The archive holds a file for each rank.",
        query=ProfileQuery,
        reply=Raw("application/zip"),
    ),
    "POST /v1/pods/{name}/drain": Operation("Empty a pod that is about to go.", reply=FleetStatus),
    "POST /sleep": Operation("Free the GPUs of a pool, or of all.", query=SleepQuery),
    "POST /wake_up": Operation("Bring back `weights` or `kv_cache`; with no `tags`, both.", query=WakeQuery),
    "GET /is_sleeping": Operation("Whether a pool sleeps.", query=PoolQuery, reply=fields("Asleep", is_sleeping=bool)),
}

_WEIGHTS = {
    "GET /v1/weights": Operation("The served tensors, their version and their digests.", reply=Served),
    "PUT /v1/weights/uploads/{upload}/{block}": Operation("Add a block to an upload.", body=_BYTES, status=204),
    "GET /v1/weights/uploads/{upload}/{block}": Operation("Read a block. Engines call this.", reply=_BYTES),
    "POST /v1/weights/uploads/{upload}": Operation("Make an upload the next version.", body=Update, reply=Published),
    "DELETE /v1/weights/uploads/{upload}": Operation("Abandon an upload.", status=204),
    "POST /v1/weights/versions/{version}/rollback/{upload}": Operation(
        "Publish a version's weights as the next version. A retry repeats `upload`, any new name.", reply=Published
    ),
    "GET /v1/weights/versions/{version}/checkpoint": Operation(
        "A version as an archive of a checkpoint folder.", reply=Raw("application/x-tar")
    ),
    "POST /v1/handover": Operation(
        "Start a receiver of weights on the trainer's host.", body=ReceiverWanted, reply=Invitation
    ),
}

_SESSIONS = {
    "POST /v1/sessions": Operation("Open a session.", body=OpenSession, body_required=False, reply=Session),
    "GET /v1/sessions/{session}": Operation("The tokens of a session's finished turns.", reply=Segments),
    "DELETE /v1/sessions/{session}": Operation("Close a session.", status=204),
    "POST /v1/sessions/{session}/chat/completions": _stock("Complete a chat, and record the turn.", streams=True),
    "GET /v1/sessions/{session}/models": Operation("List the models, under a session's base URL.", reply=_STOCK),
}

_OPENAI = {
    "POST /v1/completions": _stock("Complete text or token ids.", streams=True),
    "POST /v1/chat/completions": _stock("Complete a chat.", streams=True),
    "GET /v1/models": Operation("List the names that `model` takes.", reply=_STOCK),
    "GET /v1/models/{name}": Operation("Describe a model.", reply=_STOCK),
}

_VLLM = {
    "POST /inference/v1/generate": _stock("Sample from token ids.", streams=True),
    "POST /v1/chat/completions/render": _stock("Render a chat to token ids."),
    "POST /tokenize": _stock("Turn text or a chat into token ids."),
    "POST /detokenize": _stock("Turn token ids into text."),
    "GET /health": Operation("Whether the policy pool can sample, and if not, why."),
    "GET /version": Operation("The engines' release of vLLM.", reply=fields("Release", version=str)),
    "GET /server_info": Operation("An engine's configuration.", query=FormatQuery, reply=_STOCK),
    "GET /get_world_size": Operation(
        "How many ranks join a trainer's NCCL group.", query=WorldSizeQuery, reply=fields("WorldSize", world_size=int)
    ),
    "GET /weight_info": Operation("The current version.", reply=fields("WeightInfo", weight_version=str)),
    "POST /pause": Operation("Pause the policy.", query=PauseQuery, reply=_PAUSE_STATE),
    "POST /resume": Operation("End a pause.", reply=_PAUSE_STATE),
    "GET /is_paused": Operation("Whether the policy is paused.", reply=fields("Paused", is_paused=bool)),
    "POST /reset_prefix_cache": Operation(
        "Empty every engine's prefix cache.", query=ResetQuery, reply=fields("Reset", success=bool)
    ),
    "POST /reset_mm_cache": Operation("Empty every engine's cache of processed images."),
    "POST /reset_encoder_cache": Operation("Empty every engine's cache of encoded images."),
    "POST /v1/load_lora_adapter": Operation("Publish an adapter from a shared folder.", body=LoadAdapter, reply=_TEXT),
    "POST /v1/unload_lora_adapter": Operation("Forget an adapter's name.", body=UnloadAdapter, reply=_TEXT),
    "POST /update_weights": Operation(
        "Publish a checkpoint from a shared folder, or receive an NCCL broadcast.", body=UpdateWeights, reply=_MESSAGE
    ),
    "POST /init_weight_transfer_engine": Operation("Join a trainer's NCCL group.", body=Init, reply=_MESSAGE),
    "POST /shutdown_weight_transfer_engine": Operation("Leave the NCCL group.", reply=_MESSAGE),
    "POST /start_weight_update": Operation("Begin a version that comes by broadcast.", reply=_MESSAGE),
    "POST /finish_weight_update": Operation(
        "Publish what was broadcast.", body=Finish, body_required=False, reply=_MESSAGE
    ),
}

SECTIONS = {
    "Sampling": _SAMPLING,
    "Fleet": _FLEET,
    "Weights": _WEIGHTS,
    "Sessions": _SESSIONS,
    "OpenAI": _OPENAI,
    "vLLM": _VLLM,
}
