"""Publishing weights. Only `api`, `codec` and `sources.folder` can be imported without torch."""
