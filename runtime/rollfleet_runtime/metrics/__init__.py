"""What `GET /metrics` reports: `meters` counts events, and `gauges` reads the fleet when it is scraped."""
