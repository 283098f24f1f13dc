"""A source of single samples from live traffic, which tells each what became of it."""
