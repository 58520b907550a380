"""Has vLLM zero each block of the KV cache before a sample gets it, as it does by itself only for hybrid models.

Attention kernels mask the unused end of a block by multiplying by zero, which does not clear a NaN. One left by a
sample, or by a version that diverged, would fail each later sample in that block, and spread from there.
"""

from vllm.v1 import kv_cache_interface as caches


def zero_new_blocks() -> None:
    """In the core and in each rank. Some releases assign to this, and others derive it."""
    caches.KVCacheConfig.needs_kv_cache_zeroing = property(lambda config: bool(config.kv_cache_groups), lambda *_: None)


def zero_windows_on_cpu() -> None:
    """The CPU runner zeroes only the kinds of layer that it knows by this name."""
    from vllm.v1.worker import cpu_model_runner

    kinds = (caches.FullAttentionSpec, caches.SlidingWindowSpec, caches.ChunkedLocalAttentionSpec)
    cpu_model_runner.FullAttentionSpec = kinds
