"""Copies of a release's source, as a contributor's checkout would be."""

import shutil
import subprocess
from contextlib import contextmanager

from conformance.export.patch import patch_for
from tests.harness import python_of


def package_of(version):
    (package,) = python_of(version).parents[1].glob("lib/*/site-packages/vllm")
    return package


def copy_of(version, folder):
    """With none of what a build makes."""
    built = shutil.ignore_patterns("__pycache__", "*.so", "_version.py", "third_party", "vllm-rs")
    shutil.copytree(package_of(version), folder / "vllm", ignore=built)
    (folder / "PKG-INFO").write_text(f"Name: vllm\nVersion: {version}\n")
    return folder


def change(tree, *edits):
    for function, old, new, *_ in edits:
        module, _, name = function.partition(":")
        path = tree / "vllm" / f"{module.replace('.', '/')}.py"
        before, definition, after = path.read_text().partition(f"def {name.rpartition('.')[2]}(")
        assert old in after
        path.write_text(before + definition + after.replace(old, new, 1))


@contextmanager
def changed(tree, *edits):
    paths = {
        tree / "vllm" / f"{edit.function.partition(':')[0].replace('.', '/')}.py" for edit in edits
    }
    before = {path: path.read_text() for path in paths}
    diff = patch_for(edits, str(tree / "vllm")).diff
    subprocess.run(["git", "apply"], cwd=tree, input=diff, text=True, check=True)
    try:
        yield
    finally:
        for path, text in before.items():
            path.write_text(text)


def git(tree, *words):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    done = subprocess.run(
        ["git", *identity, *map(str, words)], cwd=tree, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def commit(tree, message):
    git(tree, "add", "--all")
    git(tree, "commit", "--allow-empty", "-qm", message)
    return git(tree, "rev-parse", "HEAD")
