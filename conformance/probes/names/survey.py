"""Compare a build with its base release's lock: which private names it has, renamed or lost."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import NamedTuple

from conformance.probes.names import lock_files, rename_detection
from conformance.probes.names.loaded import Loaded
from conformance.probes.names.lock_files import Entry, Lock
from conformance.probes.names.outlines import Members, Outline, Parameters, Sources
from conformance.probes.names.table import OWNERS, Place, Use

# As the new name in `--rename`, it says that the old one was removed on purpose.
REMOVED = "-"


class Rename(NamedTuple):
    owner: str  # a class or a module, by its full name
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.owner}.{self.old}={self.new}"


class Lost(NamedTuple):
    owner: str
    name: str
    use: Use
    guess: str | None
    listed_as: tuple[str, ...]  # OWNER.NAME, of it or of each of its members


class Subject(NamedTuple):
    """A build's source, and the base release and locks to compare it with."""

    files: Sources
    base: Sources  # for a source tree, its release; otherwise the same as `files`
    lock: Lock | None
    next_lock: Lock | None  # for a build between two releases
    given: Sequence[Rename]


@dataclass
class Survey:
    places: dict[str, Place] = field(default_factory=dict)
    present: set[str] = field(default_factory=set)  # as OWNER.NAME, by the table's names
    lost: list[Lost] = field(default_factory=list)
    followed: list[Rename] = field(default_factory=list)  # detected without a `--rename`
    notes: list[str] = field(default_factory=list)
    # The base's name for each renamed member, and for the caller of each split-off function.
    old_names: dict[str, str] = field(default_factory=dict)
    # For a method and its parameters here: each parameter of the base, and its name here.
    parameters: dict[tuple[str, Parameters], dict[str, str | None]] = field(default_factory=dict)


def survey(subject: Subject, loaded: Loaded | None = None) -> Survey:
    return _Surveyor(subject, loaded).run()


class _Surveyor:
    def __init__(self, subject: Subject, loaded: Loaded | None) -> None:
        self._subject, self._loaded, self._found = subject, loaded, Survey()
        self._as_next_release: list[str] = []
        self._changed: set[str] = set()

    def run(self) -> Survey:
        differing = []
        for key, owner in OWNERS.items():
            lock = self._subject.lock
            entry = lock.entries[key] if lock else Entry(owner.place, {}, frozenset())
            if self._is_as_locked(key, entry):
                self._found.places[key] = entry.place
                self._found.present.update(f"{key}.{name}" for name in entry.has)
            elif outline := self._outline(key, entry):
                base = self._subject.base.outline(entry.place) or outline
                self._changed |= base.members.keys() ^ outline.members.keys()
                differing.append((key, entry, base, outline))
        for each in differing:
            self._compare(*each)
        if self._as_next_release and self._subject.next_lock:
            self._found.notes.append(
                f"this build is taken to be like vLLM {self._subject.next_lock.version} in "
                f"having no {', '.join(self._as_next_release)}"
            )
        return self._found

    def _is_as_locked(self, key: str, entry: Entry) -> bool:
        if entry.has.keys() | entry.lacks != OWNERS[key].uses.keys():
            return False
        files, loaded, place = self._subject.files, self._loaded, entry.place
        if not entry.digest:
            # The release lacks it, but a later build may have gained it.
            is_release = files is self._subject.base and not self._subject.next_lock
            return is_release or not files.outline(place)
        if files.digest(place, entry.other_modules) != entry.digest:
            return False
        if not (loaded and loaded.has_changed(place)):
            return True
        # Most patches change only function bodies, which leaves the lock valid.
        now = loaded.outline(place)
        if not now or loaded.has_new_functions(place) or entry.lacks & now.members.keys():
            return False
        return all(now.members.get(name, False) == each for name, each in entry.has.items())

    def _outline(self, key: str, entry: Entry) -> Outline | None:
        """The owner's outline. A lost class or module is reported once, not for each member."""
        files, base, place = self._subject.files, self._subject.base, entry.place
        outline = lock_files.locate(files, place, base if base is not files else None)
        module, guess = Place(place.module), None
        if not outline and entry.has and place.cls:
            old, dot, inner = place.cls.partition(".")
            before, now = base.outline(module), files.outline(module)
            if before and now and not self._is_excused(key, *entry.has):
                changed = before.members.keys() ^ now.members.keys()
                found = rename_detection.compare(before, now, changed)
                new, guess = self._new_name(now, old, found, True), found.likely.get(old)
                outline = files.outline(Place(place.module, new + dot + inner)) if new else None
        if outline and self._loaded and self._loaded.has_changed(outline.place):
            outline = self._loaded.outline(outline.place)
        if not outline and entry.has:
            uses = [OWNERS[key].uses[name] for name in entry.has]
            unchecked = "; ".join(dict.fromkeys(each.unchecked for each in uses))
            use = Use(unchecked, bool(place.cls), all(each.is_only_watched for each in uses))
            owner, _, name = str(place).rpartition(".")
            lost = Lost(owner, name, use, guess, tuple(f"{key}.{each}" for each in entry.has))
            self._lose(lost, (owner,), self._is_excused(key, *entry.has))
        return outline

    def _compare(self, key: str, entry: Entry, base: Outline, outline: Outline) -> None:
        found = rename_detection.compare(base, outline, self._changed)
        self._found.places[key] = outline.place
        old_names = {new: old for old, new in found.certain.items()}
        for part, whole in found.split_from.items():
            old_names[part] = old_names.get(whole, whole)
        self._found.old_names |= old_names
        for name, use in OWNERS[key].uses.items():
            now = name if name in outline.members else None
            is_excused = self._is_excused(key, name)
            if not now and name in entry.has and not is_excused:
                now = self._new_name(outline, name, found, use.can_follow)
            if now:
                self._found.present.add(f"{key}.{name}")
                self._compare_parameters(outline, name, now, entry.has)
            elif name in entry.has:
                others = outline.members.keys() - OWNERS[key].uses.keys()
                # With no base to tell which names are new, guess by spelling alone.
                alike = get_close_matches(name, others, 1) if base is outline else []
                guess = (found.certain | found.likely).get(name) or next(iter(alike), None)
                lost = Lost(str(outline.place), name, use, guess, (f"{key}.{name}",))
                self._lose(lost, tuple(map(str, outline.lineage)), is_excused)

    def _new_name(
        self, outline: Outline, old: str, found: rename_detection.Renames, can_follow: bool
    ) -> str | None:
        if not can_follow:
            return None
        lineage = set(map(str, outline.lineage))
        for each in self._subject.given:
            if each.old == old and each.new in outline.members and each.owner in lineage:
                return each.new
        if new := found.certain.get(old):
            rename = Rename(str(outline.place), old, new)
            if rename not in self._found.followed:
                self._found.followed.append(rename)
                self._found.notes.append(f"followed the rename of {rename.owner}.{old} to {new}")
        return new

    def _is_excused(self, key: str, *names: str) -> bool:
        later = self._subject.next_lock
        return bool(later and later.entries[key].lacks.issuperset(names))

    def _lose(self, lost: Lost, lineage: tuple[str, ...], is_excused: bool) -> None:
        if is_excused:
            self._as_next_release.append(f"{lost.owner.rpartition('.')[2]}.{lost.name}")
        elif any(Rename(each, lost.name, REMOVED) in self._subject.given for each in lineage):
            self._found.notes.append(
                f"{lost.owner}.{lost.name} was removed, so this is unchecked: {lost.use.unchecked}"
            )
        else:
            # A class may also be listed among its module's names. Report it once.
            others = [each for each in self._found.lost if each[:2] != lost[:2]]
            names = (
                name for each in self._found.lost if each not in others for name in each.listed_as
            )
            self._found.lost = [*others, lost._replace(listed_as=(*names, *lost.listed_as))]

    def _compare_parameters(self, outline: Outline, name: str, now: str, had: Members) -> None:
        before, after = had.get(name), outline.members[now]
        if before is None or after is None or before == after:
            return
        old, new = ([each for each in some if each != "*"] for some in (before, after))
        renamed = {a: b for a, b in zip(old, new, strict=False) if a not in new and b not in old}
        places = {each: each if each in new else renamed.get(each) for each in old}
        self._found.parameters[name, tuple(new)] = places
        self._found.notes += [
            f"the parameter {a} of {outline.place}.{name} is taken to be {b}, which has its place"
            for a, b in renamed.items()
        ]


def refusal(subject: Subject, lost: Sequence[Lost]) -> str | None:
    if not (lost and subject.lock):
        return None
    lines = [f"cannot observe this build, which lacks names that vLLM {subject.lock.version} has:"]
    flags, can_guess = [], True
    for each in lost:
        lines += [f"  {each.owner}.{each.name}", f"    unchecked without it: {each.use.unchecked}"]
        if each.use.can_follow:
            flags.append(f"  --rename {Rename(each.owner, each.name, each.guess or 'NEW_NAME')}")
            can_guess &= bool(each.guess)
        else:
            lines.append("    --rename cannot follow it: vllm-conformance must learn any new name")
    if flags:
        lines += [f"If renamed{'' if can_guess else ', with the new name filled in'}, add:", *flags]
    lines.append(f"For a name that is meant to be gone, add --rename FULL.NAME={REMOVED}")
    return "\n".join(lines)
