"""What the fork server imports. It can be given no function to run, so importing this does the work."""

from rollfleet_runtime.imports import lasting_imports
from rollfleet_runtime.logs import configure_engine_logging

# vLLM logs as it is imported.
configure_engine_logging()

with lasting_imports():
    import ray  # noqa: F401
    import vllm.v1.engine.async_llm
    import vllm.v1.executor.multiproc_executor
    from vllm.platforms import current_platform

    import rollfleet_runtime.engine.core_calls
    import rollfleet_runtime.engine.forking  # noqa: F401

    # A GPU worker's imports may initialise CUDA, which does not survive a fork.
    if current_platform.is_cpu():
        import vllm.v1.worker.cpu_model_runner
        import vllm.v1.worker.cpu_worker  # noqa: F401
