"""The model's outputs under an edit, computed as cheaply as is exact."""
