"""Tests of a scheduler with no engine, as vLLM has them. They run under vLLM's interpreter."""

import copy

import pytest
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus


@pytest.fixture(scope="module")
def core():
    settings = {"max_model_len": 64, "async_scheduling": False, "enable_prefix_caching": False}
    engine = LLMEngine.from_engine_args(EngineArgs(model="llama", block_size=4, **settings))
    return engine.engine_core.engine_core


@pytest.fixture
def scheduler(core):
    config, layout = core.vllm_config, copy.deepcopy(core.scheduler.kv_cache_config)
    scheduler = Scheduler(config, layout, core.structured_output_manager, block_size=4)
    scheduler.add_request(Request("a", [9] * 6, SamplingParams(max_tokens=4), None))
    scheduler.update_from_output(scheduler.schedule(), ModelRunnerOutput(["a"], **_ONE_TOKEN))
    return scheduler


_ONE_TOKEN = {"sampled_token_ids": [[9]]}


def test_that_frees_blocks_itself(scheduler):
    scheduler.kv_cache_manager.free(scheduler.requests["a"])
    assert scheduler.schedule().num_scheduled_tokens


def test_that_aborts(scheduler):
    scheduler.finish_requests("a", RequestStatus.FINISHED_ABORTED)
    assert not scheduler.running
