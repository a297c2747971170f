"""From a user's batches to outputs, labels and groups, and the task that reads them."""
