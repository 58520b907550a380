"""A whole fleet on this machine: `rollfleet up`."""
