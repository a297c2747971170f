"""A result as text, JSON and HTML."""
