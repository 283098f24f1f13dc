"""A parameter server that holds the shared weights, and the plugin that syncs replicas with it.

`hook` gives each replica a `SyncClient`, which decides when to push and pull, and a `ReplicaState`,
which computes what to push. They reach the `ServerState` through a `Session`. The server decides
when to apply pushes, and its `WeightStore` does the arithmetic.
"""
