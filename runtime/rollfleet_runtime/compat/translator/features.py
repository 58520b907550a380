"""Images as vLLM's processed features, which the route `render` gives and the route `generate` takes.

Tensors that do not fit the model or their place in the prompt would crash an engine, and engines cache an image under
its hash. So each image's hash here signs its tensors, its size in tokens and its model, and only features that still
match their hashes are taken.
"""

import hmac
import os
from base64 import b64decode
from typing import Any

from rollfleet.errors import InvalidRequestError
from rollfleet_runtime.link.messages import Features, Image

_AS_RENDERED = "Send features as /v1/chat/completions/render gave them for this model, and change only their offsets."


def sealed(features: Any, prompt: dict[str, Any], model: str) -> Any:
    """vLLM's `MultiModalFeatures` for `prompt`, with our hashes."""
    if features is not None:
        images = zip(features.kwargs_data["image"], prompt["mm_placeholders"]["image"], strict=True)
        features.mm_hashes = {"image": [_digest(model, data, place.get_num_embeds()) for data, place in images]}
    return features


def read_features(features: Any, prompt_length: int, model: str) -> Features:
    if set(features.mm_hashes) != {"image"} or not features.kwargs_data:
        raise InvalidRequestError(f"`features` must hold images, with their kwargs_data. {_AS_RENDERED}")
    images = []
    given = features.mm_hashes["image"], features.kwargs_data["image"], features.mm_placeholders["image"]
    for index, (digest, data, place) in enumerate(zip(*given, strict=True)):
        # From vLLM 0.36, a place may hold other tokens among the image's.
        is_embed = getattr(place, "is_embed", None)
        size = place.length if is_embed is None else sum(is_embed)
        if data is None or digest != _digest(model, data, size):
            raise InvalidRequestError(f"Image {index} of `features` does not match its hash and length. {_AS_RENDERED}")
        if place.offset + place.length > prompt_length:
            raise InvalidRequestError(f"Image {index} of `features` lies past the end of token_ids.")
        images.append(Image(digest, b64decode(data), place.offset, place.length, is_embed))
    # It repeats part of kwargs_data, and no hash covers it.
    features.mm_metadata = None
    return Features(images)


def _digest(model: str, data: str, size: int) -> str:
    """Keyed with a secret that clients lack, and that outlives a gateway."""
    key = os.environ["ROLLFLEET_OPERATOR_TOKEN"].encode()
    return hmac.digest(key, f"features\n{model}\n{size}\n{data}".encode(), "sha256").hex()
