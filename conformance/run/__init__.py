"""Apply operations to an engine and check it: `Run`, replay, and comparing fronts."""
