"""A build that lacks a name that we use is refused or followed, and never passes blind."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from conformance.errors import EngineError
from conformance.probes import renames
from conformance.probes.hooks import watch
from conformance.probes.names import lock_files
from conformance.probes.names.outlines import Sources
from conformance.probes.names.survey import Rename, Subject, Survey, refusal, survey
from conformance.probes.names.table import OWNERS
from conformance.releases import catalog
from conformance.run.replay import replay
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Finish
from tests.harness import BEFORE_NEWEST, NEWEST, nightly
from tests.trees import package_of

NAMES = [(key, name) for key, owner in OWNERS.items() for name in owner.uses]
RELEASES = [NEWEST, *map(nightly, BEFORE_NEWEST)]
SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
BLOCK_IS_REUSED = Trace(
    (Add("a", 2, 1), Finish("a"), Add("b", 2, 1), Finish("b")),
    {"block_size": 8, "max_model_len": 8, "enable_prefix_caching": False}
    | {"max_num_seqs": 1, "num_gpu_blocks_override": 4},
    "nemotron-h",
)


def write_outline(package, lock, only=None, without=None):
    """A package that has just the lock's names, or one module of it."""
    texts = {}
    for key, (place, has, *_) in lock.entries.items():
        if has and only in (None, place.module) and tuple(place) != without:
            nesting = list(filter(None, place.cls.split(".")))
            text = texts.get(place.module, "")
            for depth, name in enumerate(nesting):
                is_open = depth < len(nesting) - 1 and f"class {name}:" in text
                text += "" if is_open else f"{' ' * depth}class {name}:\n{' ' * (depth + 1)}pass\n"
            kept = (name for name in has if (key, name) != without)
            texts[place.module] = text + "".join(f"{' ' * len(nesting)}{n} = 0\n" for n in kept)
    for module, text in texts.items():
        (folder := package.joinpath(*module.split("."))).mkdir(parents=True, exist_ok=True)
        (folder / "__init__.py").write_text(text)
    return Sources(package)


def test_each_supported_v1_release_has_a_lock_of_the_whole_table():
    """If not, run `python -m conformance.releases.write_locks`."""
    assert lock_files.versions() == [each.version for each in catalog.SUPPORTED if not each.has_v0]
    locks = list(map(lock_files.load, lock_files.versions()))
    for lock in locks:
        assert lock_files.dumps(lock) == (lock_files.FOLDER / f"{lock.version}.toml").read_text()
        listed = {(k, n) for k, entry in lock.entries.items() for n in (*entry.has, *entry.lacks)}
        assert listed == set(NAMES)
    assert [(k, n) for k, n in NAMES if not any(n in each.entries[k].has for each in locks)] == []


@pytest.mark.vllm
@pytest.mark.parametrize("version", RELEASES)
def test_a_lock_is_what_its_release_gives(version):
    assert lock_files.lock_of(Sources(package_of(version)), version) == lock_files.load(version)


def test_a_build_without_any_one_name_is_refused(tmp_path):
    left = set(NAMES)
    for version in reversed(lock_files.versions()):
        released = lock_files.load(version)
        if not (
            its_own := {(key, name) for key, name in left if name in released.entries[key].has}
        ):
            continue
        left -= its_own
        base = write_outline(tmp_path / version, released)
        lock, package = lock_files.lock_of(base, version), tmp_path / "build" / version
        assert survey(Subject(write_outline(package, released), base, lock, None, ())).lost == []
        for key, name in sorted(its_own):
            place = released.entries[key].place
            build = Subject(
                write_outline(package, released, place.module, (key, name)), base, lock, None, ()
            )
            found = survey(build)
            assert [(each.owner, each.name) for each in found.lost] == [(str(place), name)]
            assert f"{key}.{name}" not in found.present
            assert OWNERS[key].uses[name].unchecked in refusal(build, found.lost)
            write_outline(package, released, place.module)
    assert not left


class Renamed(Sources):
    """A release's source, read as if these words had been changed all through it."""

    def __init__(self, package, new_names):
        super().__init__(package)
        self._words, self._new = re.compile(rf"\b({'|'.join(new_names)})\b".encode()), new_names

    def _read(self, module):
        def line_of(line):
            is_import = line.startswith(b"from ")
            return (
                line
                if is_import
                else self._words.sub(lambda m: self._new[m[0].decode()].encode(), line)
            )

        text = super()._read(module)
        return text and b"\n".join(map(line_of, text.split(b"\n")))


@pytest.mark.vllm
@pytest.mark.parametrize("version", RELEASES)
def test_each_renamed_name_is_followed_or_refused_with_the_flag_that_follows_it(version):
    lock, base = lock_files.load(version), Sources(package_of(version))
    of_classes = [(k, n) for k, n in NAMES if OWNERS[k].place.cls and n in lock.entries[k].has]
    words = sorted({name for _, name in of_classes} - {"__getitem__"})
    # The new names say nothing of the old. Neighbours in a class mostly fall in different rounds.
    for some in (words[::2], words[1::2]):
        new_names = {old: f"n{number}" for number, old in enumerate(some)}
        build = Subject(Renamed(base.package, new_names), base, lock, None, ())
        found = survey(build)
        flags = re.findall(r"^  --rename (\S+)$", refusal(build, found.lost), re.MULTILINE)
        given = list(map(renames.parse, flags))
        assert [each for each in (*found.followed, *given) if new_names[each.old] != each.new] == []
        assert len(found.followed) == sum("followed the rename" in note for note in found.notes) > 0

        lost = {(each.owner, each.name) for each in survey(build._replace(given=given)).lost}
        for key, name in ((key, name) for key, name in of_classes if name in new_names):
            place, can_follow = str(lock.entries[key].place), OWNERS[key].uses[name].can_follow
            assert ((place, name) in lost) != can_follow
            assert (place, name) in {each[:2] for each in (*found.lost, *found.followed)}


@pytest.fixture
def build_with(tmp_path):
    """The survey of a package that has only the scheduler's module, before and after a change."""

    def surveyed(before, after, given=(), next_lock=None, elsewhere=""):
        sources = []
        for name, text in (("base", before), ("build", after)):
            (folder := tmp_path / name / "v1/core/sched").mkdir(parents=True, exist_ok=True)
            (folder / "scheduler.py").write_text(text)
            (folder / "other.py").write_text(elsewhere if name == "build" else "")
            sources.append(Sources(tmp_path / name))
        lock = lock_files.lock_of(sources[0], NEWEST)
        return survey(Subject(sources[1], sources[0], lock, next_lock, given))

    return surveyed


CLASS = """
class Scheduler:
    def __init__(self):
        self.deferred_frees = []
    def schedule(self, throttle):
        return self.deferred_frees.pop()
"""


def test_a_name_that_a_like_one_replaces_is_not_followed_unless_it_is_used_alike(build_with):
    other = CLASS.replace("deferred_frees", "spare")
    assert build_with(CLASS, other).followed == [Rename(SCHEDULER, "deferred_frees", "spare")]
    found = build_with(CLASS, other.replace("pop()", "clear()"))
    assert (found.followed, [each.guess for each in found.lost]) == ([], ["spare"])


def test_a_class_is_followed_to_another_module_or_name(build_with):
    moved = build_with(CLASS, "", elsewhere=CLASS)
    assert (moved.lost, moved.places["Scheduler"].module) == ([], "v1.core.sched.other")
    renamed = build_with(CLASS, CLASS.replace("Scheduler", "Planner"))
    assert (renamed.lost, renamed.places["Scheduler"].cls) == ([], "Planner")
    assert [(each.name, each.guess) for each in build_with(CLASS, "").lost] == [("Scheduler", None)]


def test_a_name_that_is_meant_to_be_gone_is_noted_with_what_goes_unchecked(build_with):
    without = CLASS.replace("self.deferred_frees", "queue")
    found = build_with(CLASS, without, [renames.parse(f"{SCHEDULER}.deferred_frees=-")])
    assert not found.lost and "Scheduler.deferred_frees" not in found.present
    assert OWNERS["Scheduler"].uses["deferred_frees"].unchecked in found.notes[0]


def test_a_build_between_two_releases_may_lack_only_what_the_next_one_lacks(build_with, tmp_path):
    without = CLASS.replace("self.deferred_frees", "queue")
    assert build_with(CLASS, without, next_lock=lock_files.load(NEWEST)).lost
    found = build_with(
        CLASS, without, next_lock=lock_files.lock_of(Sources(tmp_path / "build"), "9")
    )
    assert not found.lost and "Scheduler.deferred_frees" in found.notes[0]


@pytest.mark.parametrize(
    ("release", "own", "expected"),
    [
        ("0.35.0", "0.35.0+cu129", ("0.35.0", None)),
        ("0.35.0", "0.35.1.dev12+g1a2b3c", ("0.35.0", "0.36.0")),
        ("0.36.0", "0.36.0rc1", ("0.36.0", "0.35.0")),
        ("0.36.0rc1", "0.36.0rc1", ("0.35.0", "0.36.0")),
        ("0.99.0", "0.99.0", (NEWEST, None)),
        ("0.20.0", "0.20.0", (None, None)),
    ],
)
def test_which_locks_a_build_is_held_against(release, own, expected):
    assert tuple(each and each.version for each in lock_files.around(release, own)) == expected


def test_a_watcher_gets_what_it_names_however_the_method_has_grown():
    class Grown:
        def free(self, why, request, now=False, *, quietly=False): ...

        def shrunk(self, request): ...

    seen, grown = [], Grown()
    base = {"request": "request", "now": "now"}
    parameters = {
        ("free", ("why", "request", "now", "quietly")): base,
        ("shrunk", ("request",)): base | {"now": None},
    }
    renames.install([], Survey(parameters=parameters))
    try:
        watch(grown, "free", before=lambda request, *, now: seen.append((request, now)))
        watch(grown, "free", after=lambda _, request: seen.append(request))
        with pytest.raises(EngineError, match="no longer has the parameter now"):
            watch(grown, "shrunk", before=lambda request, *, now: None)
    finally:
        renames.uninstall()
    grown.free("done", "a", True)
    grown.free(quietly=True, request="b", why="aborted")
    assert seen == [("a", True), "a", ("b", False), "b"]


@contextmanager
def patched(engine_for, name):
    """In an engine server of its own, since nothing undoes it."""
    engine = engine_for(NEWEST, "sim")
    engine._new_server()
    engine.patch(f"{Path(__file__).with_name('names_in_memory.py')}::{name}")
    try:
        yield engine
    finally:
        engine.discard()


def test_a_fault_does_not_hide_behind_a_rename(engine_for):
    clean = replay(engine_for(NEWEST, "sim"), BLOCK_IS_REUSED).result
    assert clean.findings == [] and not any("rename" in note for note in clean.notes)
    with patched(engine_for, "zeroing_renamed_and_dropped") as engine:
        result = replay(engine, BLOCK_IS_REUSED).result
    assert [each.signature[:2] for each in result.findings] == [("state-provenance", "not-zeroed")]
    assert f"followed the rename of {SCHEDULER}.needs_kv_cache_zeroing to wipes" in result.notes


def test_all_that_a_patch_has_lost_is_named_at_once(engine_for):
    with patched(engine_for, "three_names_lost") as engine, pytest.raises(EngineError) as refused:
        replay(engine, BLOCK_IS_REUSED)
    assert re.findall(r"^  --rename \S+\.(\S+)$", str(refused.value), re.MULTILINE) == [
        "deferred_frees=fenced_blocks",
        "needs_kv_cache_zeroing=skips_zeroing",
        "_trim_surplus_tokens=NEW_NAME",
    ]


@pytest.mark.parametrize(
    ("patch", "named"),
    [
        ("released_subclass", "SinkFullAttentionManager"),
        ("new_subclass", "ForgetfulManager"),
        ("new_spec", "PackedSpec"),
    ],
)
def test_a_subclass_of_a_cache_is_not_taken_for_its_parent(engine_for, patch, named):
    refusing = pytest.raises(EngineError, match=f"cannot observe a model with a {named}")
    with patched(engine_for, patch) as engine, refusing as refused:
        replay(engine, BLOCK_IS_REUSED)
    assert type(refused.value) is EngineError, "a search goes on past some of its subclasses"


def test_what_is_in_memory_reads_as_its_source_does(engine_for):
    with patched(engine_for, "memory_agrees_with_the_lock") as engine:
        assert replay(engine, BLOCK_IS_REUSED).result.findings == []
        assert engine.build.notes == ()
