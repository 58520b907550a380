"""The weight store, and the way of a version from an upload into the engines.

The gateway's side (`service` and what it imports) needs no torch. `replica`, `host_copy` and `job` run elsewhere.
"""
