"""A server that holds the agreed weights, and the hook that keeps replicas in step with it."""
