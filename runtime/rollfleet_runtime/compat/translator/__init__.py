"""vLLM's own serving classes, with the fleet in place of their engine.

They parse requests, render chats, detokenize, parse tool calls and write replies. The translator holds no state between
requests, and no stream depends on the engine that samples it.
"""
