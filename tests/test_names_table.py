"""The table of vLLM's names, and the code that uses them, do not drift apart."""

import ast
import re
from pathlib import Path

from mypy import build, nodes, types
from mypy.find_sources import create_source_list
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions

import conformance
from conformance.probes.names.table import OWNERS

OURS = Path(conformance.__file__).parent
# A serve line goes to vLLM's parser before any engine starts, and a name that it lacks is an error.
ROOMS = [OURS / "drive", OURS / "probes", OURS / "watch"]
OBSERVING = [p for room in ROOMS for p in (room / "v1").rglob("*.py") if "serve_" not in p.name]
OBSERVING += (p for p in (OURS / "watch").glob("*.py") if p.stem not in ("metrics", "spool"))
STAND_INS = [p for p in (OURS / "backends").rglob("*.py") if "cpu_v0" not in p.parts]
LISTED = {name for owner in OWNERS.values() for name in owner.uses}
CLASSES = {owner.place.cls for owner in OWNERS.values()}
# The http front sets its app up with these, and does not start without them.
OF_THE_SERVER = """
openai_serving_models pooler_config structured_outputs_config try_get_generation_config utils uuid
"""
PYTHONS = {name for kind in (dict, list, set, str, type, Exception) for name in dir(kind)}
NOT_VLLMS = """
__file__ __version__ cancel exitcode not_empty put_nowait queue result value wait_for get_default
Generator RandomState from_numpy inference_mode manual_seed randn random shape standard_normal
dim tensor tolist type zero_ zeros all_reduce distributed
errors Image __struct_fields__ annotation default fromarray metadata name randint validate_python
SchedulerSide WorkerSide block end forget run
calls exception_handlers generation id kill needs_http openapi parse_args path reads routes run_sync
samples save state to_thread
Context EVENTS POLLIN XPUB bind close poll recv send shadow socket underlying empty
doing max_source_positions num_mel_bins
"""
# vLLM's documented interface for building an input. It cannot be lost without an error.
PUBLIC = """
data logprob stop_reason cpu_group device_group
CUMULATIVE DELTA FINAL_ONLY batched decode extra_args flat_from_sizes from_hf_inputs
get_supported_archs finished ignore_eos lora_int_id n output_kind stop stop_token_ids
skip_reading_prefix_cache structured_outputs EmbedsPrompt TextPrompt TokensPrompt
create_engine_config disable_log_stats enable_kv_cache_events events
convert_ids_to_tokens load_inplace lora_name lora_path task text
"""
# These read a model's own config, which differs from model to model, a dataclass's default, and
# modules whose collections are only spared for speed.
MAY_BE_LENIENT = ("hf_text_config", "get_text_config", "default", "module", "torch", "language.tl")
OURS_OR_PYTHONS = ("error", "_own", "owner")


def calls_in(paths):
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                yield f"{path.name}:{node.lineno}", node.func.id, node.args


def untyped_attributes():
    """vLLM is not installed where the types are checked, so all that comes from it is `Any`."""
    options = Options()
    options.preserve_asts = options.export_types = options.ignore_missing_imports = True
    options.incremental, options.cache_dir = False, "/dev/null"
    sources = create_source_list(list(map(str, OBSERVING)), options)
    checked = build.build(sources, options)
    for source in sources:
        for each in get_subexpressions(checked.files[source.module]):
            if isinstance(each, nodes.MemberExpr):
                kind = types.get_proper_type(checked.types.get(each.expr))
                kinds = kind.items if isinstance(kind, types.UnionType) else [kind]
                if any(isinstance(types.get_proper_type(k), types.AnyType) for k in kinds):
                    yield each.name


def test_every_name_that_the_probes_and_the_driver_use_is_in_the_table():
    used = set(untyped_attributes())
    for _, function, arguments in calls_in(OBSERVING):
        named = arguments[1:] if function == "whichever" else arguments[1:2]
        if function in ("watch", "intercept", "whichever", "getattr", "setattr"):
            used |= {each.value for each in named if isinstance(each, ast.Constant)}
    ours = {"_has_sent", "_depth", "_moment", "num_nextn_predict_layers"}
    assert "deferred_frees" in used
    others = {*NOT_VLLMS.split(), *PUBLIC.split(), *OF_THE_SERVER.split()}
    assert " ".join(sorted(used - LISTED - CLASSES - PYTHONS - ours - others)) == ""


def test_every_name_in_the_table_is_used():
    paths = (
        *(p for room in ROOMS for p in room.rglob("*.py") if "names" not in p.parts),
        *STAND_INS,
    )
    assert LISTED - {w for path in paths for w in re.findall(r"\w+", path.read_text())} == set()


def test_only_the_table_says_what_a_build_has():
    lenient, asked = [], set()
    for place, function, arguments in calls_in((*OBSERVING, *STAND_INS)):
        if function == "hasattr" or (function == "getattr" and len(arguments) == 3):
            owner = ast.unparse(arguments[0])
            if not any(each in owner for each in (*MAY_BE_LENIENT, *OURS_OR_PYTHONS)):
                lenient.append(place)
        if function == "has" and isinstance(arguments[0], ast.Constant):
            asked.add(tuple(arguments[0].value.rsplit(".", 1)))
    assert lenient == []
    assert asked and [(k, name) for k, name in asked if name not in OWNERS[k].uses] == []


def test_a_name_that_a_stand_in_overrides_is_never_followed():
    """vLLM would call its own method by the new name, and ours would go unused."""
    overriding = {name: name for name in CLASSES} | {"StandInWorker": "Worker"}
    followed = []
    for node in (node for path in STAND_INS for node in ast.walk(ast.parse(path.read_text()))):
        for base in map(ast.unparse, node.bases) if isinstance(node, ast.ClassDef) else ():
            uses = OWNERS[overriding[base]].uses if base in overriding else {}
            methods = (each.name for each in node.body if isinstance(each, ast.FunctionDef))
            followed += [name for name in methods if name in uses and uses[name].can_follow]
    assert followed == []
