"""Plugins that average lock-step replicas with an all-reduce, without a server."""
