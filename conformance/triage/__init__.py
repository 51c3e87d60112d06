"""Whose a finding is, by experiment: a known bug's, the baseline's, the change's, or ours."""
