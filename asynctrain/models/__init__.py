"""What a run does with a model besides training it: listing, copying and borrowing it."""
