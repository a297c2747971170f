"""Lightning's life cycle: the callback, its loaders, its checkpoints and its ranks."""
