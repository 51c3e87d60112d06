"""What should be true, worked out from events alone. Nothing here reads an engine."""
