"""What vLLM's NIXL connectors run on with no GPU. The connectors themselves are vLLM's own.

Replaced are the NIXL agent, the socket for handshakes, the clock, and when their threads run.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace

from vllm import envs
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

from conformance.backends.nixl import network, threads
from conformance.backends.nixl.agent import Agent
from conformance.backends.patching import replace
from conformance.probes.names import has

_PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"


@cache
def install() -> None:
    modules = {
        name: import_module(f"{_PACKAGE}.{name}")
        for mode in ("base", "pull", "push")
        for name in (f"{mode}_scheduler", f"{mode}_worker")
    }
    clock = SimpleNamespace(perf_counter=lambda: network.NETWORK.now)
    for module in modules.values():
        replace(module, time=clock)
    in_turns = SimpleNamespace(Thread=threads.Thread, Event=threads.Event, Lock=threading.Lock)
    replace(modules["push_worker"], threading=in_turns)
    replace(modules["base_scheduler"], threading=in_turns, zmq_ctx=network.side_channel)
    replace(
        modules["base_worker"],
        NixlWrapper=Agent,
        ThreadPoolExecutor=network.Handshakes,
        zmq_ctx=network.side_channel,
    )
    if has("distributed.kv_transfer.kv_connector.v1.nixl.base_worker.check_nixl_version"):
        # Our agent has none, and looking for it reads every installed package's list of files.
        replace(modules["base_worker"], check_nixl_version=lambda _: None)


@contextmanager
def required_layout() -> Iterator[None]:
    """NIXL's connectors ask for this variable, which vLLM reads once for a process."""
    envs.VLLM_SSM_CONV_STATE_LAYOUT = "DS"
    get_conv_state_layout.cache_clear()
    try:
        yield
    finally:
        del envs.VLLM_SSM_CONV_STATE_LAYOUT
        get_conv_state_layout.cache_clear()
