"""The fork server imports this first, since it can be given no function to run, and vLLM logs as it is imported."""

from rollfleet_runtime.logs import configure_engine_logging

configure_engine_logging()
