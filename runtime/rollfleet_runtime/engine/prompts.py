"""Text and chat turned into token ids by vLLM's own renderer."""

from array import array
from typing import Any

from vllm.renderers import ChatParams

from rollfleet.errors import InvalidRequestError
from rollfleet.wire.failure import Failure
from rollfleet.wire.samples import Chat, Text

# The template is code, and the others would make it return something other than text.
_RESERVED_TEMPLATE_KWARGS = {"chat_template", "tokenize", "return_dict", "return_tensors"}


class Prompts:
    def __init__(self, renderer: Any, generates: bool) -> None:
        self._renderer = renderer
        self._generates = generates

    async def render_all(self, prompts: list[Text | Chat]) -> list[bytes | Failure]:
        rendered: list[bytes | Failure] = []
        for prompt in prompts:
            try:
                rendered.append(array("i", (await self.render(prompt))["prompt_token_ids"]).tobytes())
            except Exception as error:
                rendered.append(Failure.of(InvalidRequestError(str(error) or type(error).__name__)))
        return rendered

    async def render(self, prompt: Text | Chat) -> dict[str, Any]:
        """vLLM's engine input."""
        if self._renderer.tokenizer is None:
            raise InvalidRequestError("this pool has no tokenizer, so it takes only token ids.")
        if isinstance(prompt, Text):
            rendered = await self._renderer.render_cmpl_async([{"prompt": prompt.text}])
            return dict(rendered[0])
        refuse_unsafe(prompt)
        add_prompt = self._generates and not prompt.template_kwargs.get("continue_final_message")
        params = ChatParams(chat_template_kwargs={"add_generation_prompt": add_prompt, **prompt.template_kwargs})
        # vLLM's media cache assumes that all it renders reaches this engine's core.
        _, rendered = await self._renderer.render_chat_async([prompt.messages], params, skip_mm_cache=True)
        return dict(rendered[0])


def refuse_unsafe(chat: Chat) -> None:
    """vLLM would fetch any URL or load any tensor that a message names."""
    if reserved := _RESERVED_TEMPLATE_KWARGS & chat.template_kwargs.keys():
        raise InvalidRequestError(f"chat_template_kwargs cannot set {min(reserved)}.")
    for turn in chat.messages:
        content = turn.get("content")
        if not isinstance(turn.get("role"), str) or not isinstance(content, str | list | None):
            raise InvalidRequestError("each message needs a role, and text or a list of parts as its content.")
        for part in content if isinstance(content, list) else ():
            if not _is_inline(part):
                raise InvalidRequestError("a message's parts must be text, or an image_url that is a data: URL.")


def _is_inline(part: object) -> bool:
    match part:
        case {"type": "text", "text": str(), **others}:
            return not others
        case {"type": "image_url", "image_url": {"url": str(url)}, **others}:
            return not others and url.startswith("data:")
    return False
