"""Data that comes in parts, which workers load concurrently into one dataset."""
