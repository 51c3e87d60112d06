"""Hypothesis machines and strategies, the search that runs them, and shrinking."""
