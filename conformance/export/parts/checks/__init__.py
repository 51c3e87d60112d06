"""One short check in each file. A driver calls whichever functions of `hooks` it defines."""
