"""What every worker stands on: threads, supervision, devices and random streams."""
