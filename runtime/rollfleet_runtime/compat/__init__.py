"""The OpenAI API and vLLM's RL protocol, as translations onto the fleet's one sample path and one weight path.

`translator` and `publisher` are programs that the gateway starts, and `controls` runs in engines. The rest is part of
the gateway, and imports neither torch nor vLLM.
"""
