"""The searches. They see units and counts, and know neither layers nor Lightning."""
