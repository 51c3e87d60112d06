"""`vllm-conformance envs`: list or remove the cached environments of vLLM releases."""

from argparse import Namespace

from conformance.cli.output import say, show
from conformance.errors import BadInput, unknown
from conformance.releases import catalog, environments


def run(options: Namespace) -> int:
    cached = {environment.version: environment for environment in environments.cached()}
    versions = [catalog.release_for(given).version for given in options.versions]
    for version in versions:
        if version not in cached:
            raise BadInput(unknown("cached release", version, cached or ["(none is cached)"]))
    chosen = [cached[version] for version in versions or cached]
    if not chosen:
        show(f"No environments in {environments.cache_folder()}")
    for environment in chosen:
        if options.action == "prune":
            if environments.remove_if_unused(environment.version, say):
                show(f"Removed vLLM {environment.version}")
            else:
                show(f"Kept vLLM {environment.version}, which is in use")
        else:
            state = f"{environment.gigabytes:.1f} GB" if environment.is_ready else "unfinished"
            show(f"{environment.version:<12} {state:>10}  {environment.folder}")
    if chosen and options.action == "prune":
        show("uv keeps its downloads, which share these files. `uv cache clean` frees that space.")
    return 0
