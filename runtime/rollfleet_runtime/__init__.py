"""What runs inside a fleet: the gateway and its engines."""
