"""The modules from which `export.assemble` builds exported scripts and tests."""
