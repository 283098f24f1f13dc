"""Events, the plugins that consume them, and the bus between the two."""
