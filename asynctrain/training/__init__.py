"""The replicas: what they train, the arithmetic of their updates, and their workers."""
