"""Child processes of a run: starting them, ending them, and what crosses to and from them."""
