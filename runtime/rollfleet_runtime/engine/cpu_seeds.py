"""Seeded samples whose prefill takes several steps, on CPU."""

from typing import Any


class SeedsSurvivePrefill:
    """A mixin for vLLM's CPU worker.

    vLLM draws a token at each step of a prefill, and rewinds the generator when it discards one. A CPU generator cannot
    rewind, and the engine dies. So those rows draw without their generators.
    """

    model_runner: Any
    vllm_config: Any

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        if self.vllm_config.use_v2_model_runner:
            return super().sample_tokens(*args, **kwargs)  # type: ignore[misc]
        generators = self.model_runner.input_batch.generators
        discarded = self.model_runner.discard_request_mask.np
        set_aside = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return super().sample_tokens(*args, **kwargs)  # type: ignore[misc]
        finally:
            generators.update(set_aside)
