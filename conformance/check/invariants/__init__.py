"""The invariants. A file in this folder is one, and needs no mention anywhere else.

Its name is the invariant's, and its docstring is the specification. It registers its checks with
`conformance.check.registry`. Each is a pure function of the ledger and of what the engine showed.
`NEEDS`, if it has that, lists the features without which the invariant is skipped.
"""

from importlib import import_module
from pkgutil import iter_modules

from conformance.observation.profile import Profile

_MODULES = {
    each.name.replace("_", "-"): import_module(f"{__name__}.{each.name}")
    for each in iter_modules(__path__)
}
INVARIANTS = tuple(_MODULES)


def skipped(profile: Profile) -> dict[str, str]:
    """The invariants that cannot be checked on this engine, each with the last thing it lacks."""
    return {
        name: f"this engine lacks {feature}"
        for name, module in _MODULES.items()
        for feature in vars(module).get("NEEDS", ())
        if feature not in profile.features
    }
