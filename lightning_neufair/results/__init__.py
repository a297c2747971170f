"""What a repair found, and the records in which that is stored."""
