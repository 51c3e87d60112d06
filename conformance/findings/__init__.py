"""Violations, signatures, timelines and results, as data."""
