"""What connectors hold."""
