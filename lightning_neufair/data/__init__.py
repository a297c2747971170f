"""From a table in a file to tensors."""
