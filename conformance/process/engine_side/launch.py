"""The script that starts the child.

It loads this one package by its path. Putting our site-packages on the child's path would bring
our dependencies too, in front of those that its vLLM was installed with.
"""

import importlib.util
import sys
from pathlib import Path

# A process that vLLM spawns runs this file too, under another name, and needs the package as well.
spec = importlib.util.spec_from_file_location(
    "conformance", Path(__file__).parents[2] / "__init__.py"
)
assert spec and spec.loader
sys.modules["conformance"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["conformance"])

inherited = importlib.import_module("conformance.process.engine_side.inherited")
inherited.use_tree()
if __name__ == "__main__":
    from conformance.process.engine_side.fork_server import serve

    serve(*map(int, sys.argv[1:]))
else:
    inherited.catch_up()
