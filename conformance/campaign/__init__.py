"""A search on many workers and over many nights: sharing it out, and keeping what it finds."""
