"""Reproduce the vLLM bug that FINDING describes, on the V0 engine. It needs only vLLM.

Exit status: 1 if the bug shows, 0 if it does not, and 3 if this script cannot tell.
With no GPU, run it with `vllm-conformance exec`.
"""

import hashlib
import json
import os
import pathlib
import sys
import tempfile
import traceback
import types

FINDING = {
    "title": "An aborted request is never reported to the model, and its Mamba slot leaks",
    "invariant": "finished-id-delivery",
    "kind": "lost",
    "cause": "abort: never put in _finished_requests_ids",
    "severity": "error",
    "vllm": "0.5.2",
    "model": "jamba",
}
SETTINGS = {
    "skip_tokenizer_init": True,
    "disable_log_stats": True,
    "load_format": "dummy",
    "max_model_len": 512,
    "num_gpu_blocks_override": 512,
    "swap_space": 0.0078125,
    "max_num_seqs": 4,
}


def scenario():
    add("a", tokens("a", 5), max_tokens=4)
    step()
    abort("a")


# The model runner frees a request's state only when it is sent the ID as finished.
ran = []  # the requests that the runner has run
untold = []  # those of them that it has not been told are finished


def begin():
    watch(runner, "execute_model", on_batch)


def on_batch(batch):
    finished = batch.finished_requests_ids or ()
    untold[:] = [r for r in untold if not (r.is_finished() and r.request_id in finished)]
    latest = {request.request_id: request for request in admitted}
    for name in batch.request_ids_to_seq_ids or ():
        if latest[name] not in ran:
            ran.append(latest[name])
            untold.append(latest[name])


def at_end():
    if admitted[-1] not in ran:
        raise RuntimeError("the model runner's batches were not seen")
    if lost := [r.request_id for r in untold if r is not admitted[-1]]:
        raise Bug(
            f"{lost} ended and a later request has run, but the model runner never got them in "
            "finished_requests_ids, so their state is never freed"
        )


# ---- What follows starts the engine and drives it. ----

MODEL_CONFIG = {
    "architectures": ["JambaForCausalLM"],
    "model_type": "jamba",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "expert_layer_period": 2,
    "expert_layer_offset": 1,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "mamba_d_state": 4,
    "mamba_d_conv": 4,
    "mamba_expand": 1,
    "mamba_dt_rank": 4,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "float16",
}
PATIENCE = 30  # steps with no output: enough to compute every token here twice, one at a time
calls = {}  # the latest use of each request ID
admitted = []  # the scheduler's own request objects
quiet_steps = 0


class Bug(BaseException):
    """Not an Exception, so that vLLM does not catch it on its way out."""


def start(folder):
    global engine, scheduler, runner, config
    import vllm

    pathlib.Path(folder, "config.json").write_text(json.dumps(MODEL_CONFIG))
    args = vllm.EngineArgs(model=folder, **SETTINGS)
    engine = vllm.LLMEngine.from_engine_args(args)
    config, scheduler, worker = engine, engine.scheduler[0], engine.model_executor.driver_worker
    runner = getattr(worker, "worker", worker).model_runner
    runner = getattr(runner, "_base_model_runner", runner)  # multi-step wraps it
    watch(scheduler, "add_seq_group", admitted.append)


def watch(owner, method, before):
    """Show each call's first argument to `before`, and change nothing."""
    original = getattr(owner, method)

    def watched(*args, **kwargs):
        before(*[*args, *kwargs.values()][:1])
        return original(*args, **kwargs)

    setattr(owner, method, watched)


def tokens(name, length):
    """Arbitrary token IDs that follow from a name."""
    return [8 + byte % 248 for byte in hashlib.shake_128(name.encode()).digest(length)]


def add(name, prompt, max_tokens):
    import vllm

    options = dict(max_tokens=max_tokens, temperature=0.0, ignore_eos=True, detokenize=False)
    call = types.SimpleNamespace(name=name, prompt=prompt, options=options, tokens=[], open=True)
    request = (name, {"prompt_token_ids": list(prompt)}, vllm.SamplingParams(**options))
    engine.add_request(*request)
    calls[name] = call


def abort(name):
    engine.abort_request(name)
    if name in calls and calls[name].open:
        calls[name].open = False


def step(times=1):
    global quiet_steps
    for _ in range(times):
        quiet_steps += 1
        for output in engine.step():
            call = calls[output.request_id]
            for child in output.outputs:
                if child.finish_reason or len(child.token_ids) > len(call.tokens):
                    quiet_steps = 0
                if child.index == 0:
                    call.tokens = list(child.token_ids)
            call.open = call.open and not output.finished


def settle():
    """Step until every request has ended, and not once more."""
    global quiet_steps
    quiet_steps = 0
    while engine.has_unfinished_requests():
        if quiet_steps > PATIENCE:
            raise RuntimeError("the engine stopped making progress")
        step()


def pass_one_more_request():
    """The worker hears of earlier endings only when it has something to run."""
    add("last", tokens("last", 1), max_tokens=1)
    settle()


def require_settings():
    """A pass means nothing if vLLM ran with other sizes than the scenario was made for."""
    for part in (config.cache_config, config.scheduler_config, config.model_config):
        for name in ["max_num_seqs"]:
            if (actual := getattr(part, name, SETTINGS[name])) != SETTINGS[name]:
                raise RuntimeError(f"vLLM changed {name} from {SETTINGS[name]} to {actual}")


def main():
    # No usage reports, and no address but loopback.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_USE_V1="0")
    try:
        with tempfile.TemporaryDirectory() as folder:
            start(folder)
            begin()
            scenario()
            settle()
            pass_one_more_request()
            at_end()
            require_settings()
    except Bug as bug:
        print(f"FAIL: {bug}")
        return 1
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        print(f"CANNOT TELL: this script for vLLM's V0 engine stopped on {error!r}")
        return 3
    print("PASS: the bug did not show")
    return 0


if __name__ == "__main__":
    sys.exit(main())

# Written by vllm-conformance export (66f9b4d13a9c)
