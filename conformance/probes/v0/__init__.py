"""Watch V0 and read its pools, without changing what it does."""
