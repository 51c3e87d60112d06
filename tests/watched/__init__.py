"""Programs to watch, and their clients."""
