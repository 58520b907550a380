"""Hands a trainer's tensors to a receiver on the same host, which publishes them.

The receiver owns the bucket that they pass through. So the fleet opens no name or handle that a client gave it, and
how the trainer allocates its own memory does not matter.
"""
