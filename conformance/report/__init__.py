"""Results, written out: for the terminal, as JSON, and as trace files."""
