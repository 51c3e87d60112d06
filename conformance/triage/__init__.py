"""Shrink findings, and tell by replays whether each is known, pre-existing, new or our fault."""
