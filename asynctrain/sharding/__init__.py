"""A model whose weights are divided among the processes of a job, by torch's `fully_shard`."""
