"""The table's network and its training."""
