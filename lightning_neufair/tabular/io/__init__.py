"""Finding, reading and writing table files."""
