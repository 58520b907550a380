"""Receives tensors from a trainer on the same host, and publishes them as any client would."""
