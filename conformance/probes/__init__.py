"""Turn a running vLLM into events and snapshots. names/table.toml lists the names that takes."""
