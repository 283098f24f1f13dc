"""One run: its phases, its loop and its parking, built from parts that are handed in."""
