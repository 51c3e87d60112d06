"""Findings, their timelines and impact, and the results of runs, as data."""
