"""From a table's columns to inputs, labels and groups."""
