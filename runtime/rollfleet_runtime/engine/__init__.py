"""One engine. All use of vLLM is in this package."""
