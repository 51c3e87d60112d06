"""Start an engine, and apply a trace's operations to it through a front."""
