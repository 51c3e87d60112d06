"""Run a search as several shards, merge their findings, and keep them in a folder."""
