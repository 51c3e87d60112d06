"""Watch V1 and read its pools, without changing what it does."""
