"""The strategies and their objectives. They see units and counts, and know neither modules nor Lightning."""
