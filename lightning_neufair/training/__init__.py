"""The classifier that the scripts train, and the moment regulariser."""
