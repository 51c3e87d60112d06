"""A search from start to end: its findings saved as they come, and confirmed."""
