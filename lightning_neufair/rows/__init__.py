"""From a user's batches to logits, labels and groups."""
