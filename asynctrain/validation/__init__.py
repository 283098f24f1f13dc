"""Scoring a model: in the background, in the foreground, and outside any run."""
