"""Looking at a model without changing it: on an independent copy, or on the model, put back."""
