"""The Kubernetes operator that turns RolloutClusters into running fleets."""
