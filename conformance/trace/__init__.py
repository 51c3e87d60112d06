"""Operations, settings and the trace file. `ops` and `model` need only the standard library."""
