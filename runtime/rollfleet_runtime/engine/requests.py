"""Our orders, as requests for vLLM's core."""

from array import array
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from vllm import PoolingParams, SamplingParams
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.serial_utils import MsgpackDecoder

from rollfleet.errors import InvalidRequestError
from rollfleet.wire.sampling import Sampling
from rollfleet_runtime.engine.prompts import Prompts
from rollfleet_runtime.engine.running import Running, StopChecker
from rollfleet_runtime.engine.weights import EngineWeights
from rollfleet_runtime.link.messages import Features, Image, Leg, Run
from rollfleet_runtime.link.settings import ModelLimits

_PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "ignore_eos", "logit_bias", "allowed_token_ids", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "prompt_logprobs"),
)
_SCORING_TASKS = ("classify", "token_classify")


class RequestMaker:
    def __init__(self, llm: Any, tasks: tuple[str, ...], prompts: Prompts, weights: EngineWeights | None) -> None:
        self.limits = ModelLimits(llm.model_config.get_vocab_size(), llm.model_config.max_model_len)
        self._llm = llm
        self._tasks = tasks
        self._prompts = prompts
        self._weights = weights

    async def prompt_of(self, run: Run) -> dict[str, Any]:
        self.limits.check(run.prompt_ids, run.sampling)
        ids = array("i", run.prompt_ids).tolist()
        if run.media is None:
            return {"type": "token", "prompt_token_ids": ids}
        if isinstance(run.media, Features):
            return _with_features(ids, run.media.images)
        prompt = await self._prompts.render(run.media)
        if prompt["prompt_token_ids"] != ids:
            raise InvalidRequestError("its chat template gave other tokens when it was applied again.")
        return prompt

    async def make(self, request_id: str, run: Run, leg: Leg, prompt: dict[str, Any]) -> tuple[Running, Any]:
        ids = prompt["prompt_token_ids"]
        sampling = run.sampling or Sampling()
        limit = min(sampling.max_tokens or self.limits.max_model_len, self.limits.max_model_len - len(ids))
        sample = Running(leg, sampling, run.movable, limit, self._stop_checker(request_id, ids, sampling))
        params = self._sampling_params(sample, leg.index, run.chunk) if run.sampling else self._pooling_params()
        prompt = {**prompt, "prompt_token_ids": ids + sample.ids.tolist()}
        processor = self._llm.input_processor
        if sampling.structured_outputs:
            # Checking a grammar can take seconds.
            request = await processor.process_inputs_async(request_id, prompt, params, supported_tasks=self._tasks)
        else:
            request = processor.process_inputs(request_id, prompt, params, supported_tasks=self._tasks)
        request.external_req_id, request.reasoning_ended = request_id, sampling.reasoning_ended
        if self._weights is not None:
            request.cache_salt, request.lora_request = self._weights.cache_salt, self._weights.lora_request
        return sample, request

    def _sampling_params(self, sample: Running, index: int, chunk: int) -> Any:
        sampling, done = sample.sampling, len(sample.ids)
        if sampling.routed_experts and not self._llm.vllm_config.aux_output_config.enable_return_routed_experts:
            raise InvalidRequestError("routed_experts needs enable_return_routed_experts in the pool's engineArgs.")
        max_tokens = min(sample.limit - done, chunk or sample.limit)
        grammar = sampling.structured_outputs
        return SamplingParams(
            **{name: getattr(sampling, name) for name in _PASSED_ON},
            max_tokens=max_tokens,
            min_tokens=min(max(0, sampling.min_tokens - done), max_tokens),
            seed=None if sampling.seed is None else sampling.seed + index,
            stop_token_ids=list(sampling.stop_token_ids or ()),
            structured_outputs=StructuredOutputsParams(**msgspec.to_builtins(grammar)) if grammar else None,
            logprobs=sampling.logprobs or 0,
            detokenize=False,
            skip_clone=True,
        )

    def _pooling_params(self) -> Any:
        task = next((task for task in _SCORING_TASKS if task in self._tasks), None)
        if task is None:
            raise InvalidRequestError("this pool's model gives no scores: it needs a classification or reward head.")
        return PoolingParams(task=task, use_activation=False)

    def _stop_checker(self, request_id: str, prompt_ids: list[int], sampling: Sampling) -> StopChecker | None:
        """It is given the original prompt, so that a stop string may straddle an interruption."""
        if not sampling.stop:
            return None
        if self._llm.tokenizer is None:
            raise InvalidRequestError("stop strings need a tokenizer, and this pool has none.")
        params = SamplingParams(
            stop=sampling.stop,
            max_tokens=None,
            min_tokens=sampling.min_tokens,
            skip_special_tokens=sampling.skip_special_tokens,
            include_stop_str_in_output=sampling.include_stop_str_in_output,
        )
        request = SimpleNamespace(
            request_id=request_id, sampling_params=params, prompt_token_ids=prompt_ids, prompt_embeds=None
        )
        checker: StopChecker = IncrementalDetokenizer.from_new_request(self._llm.tokenizer, request)
        return checker


def _with_features(ids: list[int], images: list[Image]) -> dict[str, Any]:
    decoder = MsgpackDecoder(MultiModalKwargsItem)
    tensors = MultiModalKwargsItems({"image": [decoder.decode(bytearray(image.tensors)) for image in images]})
    places = [
        PlaceholderRange(each.offset, each.length, each.is_embed and torch.tensor(each.is_embed)) for each in images
    ]
    return dict(mm_input(ids, tensors, {"image": [image.digest for image in images]}, {"image": places}))
