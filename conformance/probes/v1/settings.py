"""The settings of a running scheduler, by the names of `EngineArgs`. No free text is among them."""

from typing import Any

_NUMBERS = (bool, int, float)


def _numbers_in(table: dict[str, Any]) -> dict[str, object]:
    return {name: value for name, value in table.items() if type(value) in _NUMBERS}


def plain_settings(scheduler: Any) -> dict[str, object]:
    config = scheduler.vllm_config
    model, parallel = config.model_config, config.parallel_config
    settings = _numbers_in(vars(config.scheduler_config) | vars(config.cache_config)) | {
        "max_model_len": model.max_model_len,
        "num_gpu_blocks_override": scheduler.kv_cache_manager.block_pool.num_gpu_blocks,
        "scheduling_policy": str(scheduler.policy.value),
        "pipeline_parallel_size": parallel.pipeline_parallel_size,
        "tensor_parallel_size": parallel.tensor_parallel_size,
    }
    if model.runner_type == "pooling":
        settings["runner"] = "pooling"
    if config.lora_config:
        settings |= {"enable_lora": True, "max_loras": config.lora_config.max_loras}
    if speculation := config.speculative_config:
        drafts = {"num_speculative_tokens": config.num_speculative_tokens}
        settings["speculative_config"] = {"method": speculation.method, **drafts}
    if transfer := config.kv_transfer_config:
        settings["kv_transfer_config"] = {
            "kv_connector": transfer.kv_connector,
            "kv_connector_extra_config": _numbers_in(transfer.kv_connector_extra_config),
        }
    return settings
