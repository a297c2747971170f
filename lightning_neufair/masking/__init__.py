"""Which units can be dropped, and how a mask reaches the model."""
