"""Start V0, apply operations to it, and empty it between examples."""
