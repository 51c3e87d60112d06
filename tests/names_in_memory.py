"""A patch for tests/test_names.py. ARGUMENT names the function to run in the engine server."""

from importlib import import_module

from conformance.patching.edits import Changes, Edit
from conformance.probes import names
from conformance.probes.names.loaded import Loaded

_SCHEDULER = "v1.core.sched.scheduler:Scheduler"
_ZEROING = ("__init__", "_get_new_block_ids_to_zero", "_update_waiting_for_remote_kv")
_NEVER_ZEROES = Edit(f"{_SCHEDULER}.{_ZEROING[1]}", "new_block_ids_to_zero or None", "None")


def _renamed(old, new, *methods):
    return [Edit(f"{_SCHEDULER}.{each}", f"self.{old}", f"self.{new}") for each in methods]


def _managers():
    return import_module("vllm.v1.core.single_type_kv_cache_manager")


def zeroing_renamed_and_dropped():
    Changes().apply([*_renamed("needs_kv_cache_zeroing", "wipes", *_ZEROING), _NEVER_ZEROES])


def three_names_lost():
    """Half a rename, one with a change of meaning, and a method that is gone."""
    Changes().apply(_renamed("deferred_frees", "fenced_blocks", "__init__"))
    Changes().apply(_renamed("needs_kv_cache_zeroing", "skips_zeroing", *_ZEROING))
    Changes().apply([Edit(_NEVER_ZEROES.function, "if not self.skips", "if self.skips")])
    del import_module("vllm.v1.engine.output_processor").OutputProcessor._trim_surplus_tokens


def _become(cls, subclass):
    construct = cls.__init__

    def __init__(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.__class__ = subclass

    cls.__init__ = __init__


def released_subclass():
    _become(_managers().FullAttentionManager, _managers().SinkFullAttentionManager)


def new_subclass():
    mamba = _managers().MambaManager
    _become(mamba, type("ForgetfulManager", (mamba,), {}))


def new_spec():
    scheduler = import_module("vllm.v1.core.sched.scheduler").Scheduler
    construct = scheduler.__init__

    def __init__(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        spec = next(iter(self.kv_cache_config.kv_cache_groups[0].kv_cache_specs.values()))
        subclass = type("PackedSpec", (type(spec),), {"__module__": type(spec).__module__})
        object.__setattr__(spec, "__class__", subclass)

    scheduler.__init__ = __init__


def memory_agrees_with_the_lock():
    """Or a patch would be refused for a name that only the source shows."""
    build = names.subject()
    for key, entry in build.lock.entries.items():
        if entry.has:
            import_module(f"vllm.{entry.place.module}")
            members = Loaded(build.files, [], lambda _: None).outline(entry.place).members
            seen = {name: members[name] for name in {*entry.has, *entry.lacks} & members.keys()}
            # The source does not say what a module has imported.
            seen |= {name: None for name in seen if entry.has.get(name, ()) is None}
            # In memory, a Triton kernel is no function, and has no parameters to read.
            seen |= {name: entry.has[name] for name in seen if name.endswith("_kernel")}
            differing = seen.items() ^ entry.has.items()
            assert not differing, f"{key}: {differing}"


if __name__ == "__patch__":
    globals()[globals()["ARGUMENT"]]()
