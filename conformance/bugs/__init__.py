"""All that we know of each vLLM bug, in a folder named for its first fixture.

    bug.toml       its record and its fixes, with the keys that `records.py` describes
    impact.json    what `python -m tests.measure.impact` has measured, once it has
    upstream.diff  for some, a patch to offer to vLLM, which `git apply` takes

All of it is model-written or measured. A trace keeps its own title, signature, releases and needs
in fixtures/, since those differ between the traces of one bug.

A fix is a small change under which a fixture passes. It tells bugs apart, and is not fit to merge.
Several may be applied together, so each leaves the text that another looks for. A fix that cures
more than its own bug would hide a regression.
"""
