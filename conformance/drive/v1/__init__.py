"""Start V1, apply operations to it, and empty it between examples."""
