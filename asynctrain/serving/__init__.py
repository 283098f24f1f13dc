"""Snapshots of a run's model, and predictions from them."""
