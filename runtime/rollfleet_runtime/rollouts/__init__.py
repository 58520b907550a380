"""Which engine runs which sample. Plain decisions, with no I/O."""
