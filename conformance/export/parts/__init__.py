"""What scripts and tests are cut from. `export.assemble` says how."""
