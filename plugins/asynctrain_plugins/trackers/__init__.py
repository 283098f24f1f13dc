"""Plugins that send a run's scalars and settings to a tracker. Each needs an extra."""
