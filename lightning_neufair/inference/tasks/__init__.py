"""A task turns a model's outputs and a batch's targets into decisions and labels."""
