"""Sample from a fleet of vLLM engines, and publish weights to it."""
