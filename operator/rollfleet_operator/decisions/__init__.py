"""What to do and what to report, as pure functions of what the API server and the gateway say."""
