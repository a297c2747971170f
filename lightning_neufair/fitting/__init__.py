"""What the callback needs from a Trainer: its loaders, its weights and its processes."""
