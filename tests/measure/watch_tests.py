"""vLLM's own `tests/v1/core` and `tests/v1/engine` run twice on `sim`: under `watch`, and with the
same backend and nothing attached. They have no network, and the models that they name are configs
with no weights. Tests that need real weights, another model or a GPU fail or are skipped in both.
One file is left out, since it starts a Ray cluster, which then waits for ever.
"""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from conformance.releases import environments
from tests.harness import COMMAND, python_of
from tests.history import RELEASE, confirm
from tests.measure import parts, tables
from tests.watched.servers import PROGRAMS

_FOLDERS = "tests/v1/core", "tests/v1/engine"
_STARTS_RAY = "tests/v1/engine/test_core_engine_actor_manager.py"
_NO_NETWORK = "unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"', "sh"
_CACHE = environments.cache_folder() / "history"


def _run(part, way):
    python, source = python_of(RELEASE), confirm.downloaded_source(_CACHE)
    with TemporaryDirectory() as scratch:
        for path in (source / "tests", source / "pyproject.toml", PROGRAMS / "outcomes_plugin.py"):
            Path(scratch, path.name).symlink_to(path.resolve())
        models = Path(confirm.__file__).with_name("stand_in_models.py")
        subprocess.run([python, "-P", models], cwd=scratch, check=True)
        paths = scratch, confirm.installed_packages(_CACHE, python)
        words = [*COMMAND, "watch", f"--vllm={RELEASE}", "--backend=sim", "--shrink-time=5s"]
        words += [f"--out={scratch}/out", "--", *_NO_NETWORK, "env", "HF_HUB_OFFLINE=1"]
        words += ["VLLM_CONFORMANCE_WATCH="] * (way == "unwatched")
        words += ["pytest", "-q", "--tb=no", "-p", "outcomes_plugin", "-p", "no:cacheprovider"]
        words += [f"--ignore={_STARTS_RAY}", "--continue-on-collection-errors", f"tests/v1/{part}"]
        variables = {"OUTCOMES": f"{scratch}/outcomes.json"}
        variables["PYTHONPATH"] = os.pathsep.join(map(str, (*paths, PROGRAMS.parents[1])))
        subprocess.run(words, cwd=scratch, env=os.environ | variables, timeout=3000)
        return [
            json.loads(Path(scratch, each).read_text())
            for each in ("outcomes.json", "out/result.json")
        ]


def main():
    folder = parts.folder_as_asked("watch-tests")
    names = [Path(each).name for each in _FOLDERS]
    done = parts.on_all_cores(
        folder, _run, [(name, way) for name in names for way in ("watched", "unwatched")]
    )
    rows, set_aside, others = [], Counter(), []
    for name, path in zip(names, _FOLDERS, strict=True):
        (watched, result), (unwatched, _) = done[name, "watched"], done[name, "unwatched"]
        passed = [
            {t for t, how in each.items() if how == "passed"} for each in (watched, unwatched)
        ]
        counts = (len(watched), *map(len, passed), len(passed[0] ^ passed[1]))
        seen = result["engines"], result["transitions"], len(result["findings"])
        rows.append([f"`{path}`", *(f"{each:,}" for each in (*counts, *seen))])
        set_aside.update({k: n for k, n in result["reached"].items() if "set aside" in k})
        others += [
            [f"`{f['test']}`", f"{f['invariant']}: {f['cause']}"] for f in result["findings"]
        ]
        others += [[f"lost in `{path}`", f"{k}: {why}"] for k, why in result["unproven"].items()]
    header = ["tests in", "tests", "pass watched", "pass unwatched", "differ"]
    tables.write(
        "watch-tests",
        "vLLM's own tests under `watch`",
        __doc__,
        tables.table([*header, "schedulers observed", "transitions", "findings"], rows),
        tables.table(["what", "how many"], sorted(set_aside.items())),
        *([tables.table(["where", "what"], others)] if others else []),
    )


if __name__ == "__main__":
    main()
