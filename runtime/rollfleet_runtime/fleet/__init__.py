"""Where engines run, and keeping them alive."""
