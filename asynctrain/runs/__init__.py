"""Whole runs: replicas, data and validation, under one owner."""
