"""isolation="process": the run is in a child process, behind the same `Run`."""
