"""Ways to put a stand-in where vLLM will find it."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType


def provide_module(name: str, **members: object) -> ModuleType:
    """Make `import name` give a module of these members, whatever is installed."""
    module = module_from_spec(ModuleSpec(name, loader=None, is_package=True))
    vars(module).update(members)
    sys.modules[name] = module
    return module


def hide_module(name: str) -> None:
    """Make `import name` fail as if it were not installed."""
    sys.modules[name] = None  # type: ignore[assignment]


def replace(owner: object, **stand_ins: object) -> None:
    """Rebind attributes that exist, so that a name which a release has moved is an error."""
    for name, stand_in in stand_ins.items():
        if not hasattr(owner, name):
            raise AttributeError(f"the cpu backend replaces {name}, which {owner!r} lacks")
        setattr(owner, name, stand_in)


def replace_function(module: object, name: str, stand_in: object) -> None:
    """Replace a function in its module, and in the vLLM modules that already imported it."""
    original = getattr(module, name)
    for module_name, importer in list(sys.modules.items()):
        if importer and module_name.startswith("vllm.") and vars(importer).get(name) is original:
            setattr(importer, name, stand_in)
