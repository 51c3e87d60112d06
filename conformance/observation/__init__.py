"""What an engine shows, as plain data: its profile, its events, and a snapshot of its pools."""
