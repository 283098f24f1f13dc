"""Checkpoints: their format on disk, and copying and writing them while training goes on."""
