"""Sleep and wake: `pools` and `routes` in the gateway, and `engine` in each actor."""
