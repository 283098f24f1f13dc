"""A source of experience that coroutines gather with recent versions of the model."""
