"""Lock-step replicas that average among themselves, with no server."""
