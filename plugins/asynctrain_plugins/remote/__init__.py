"""A parameter server and its workers in different processes, on torch.distributed's gloo."""
