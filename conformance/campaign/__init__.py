"""A search in many shards and over many nights: sharing it out, and keeping what it finds."""
