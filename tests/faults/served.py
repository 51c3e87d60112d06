"""Faults to plant in the server, each with the invariant that must name it."""

from conformance.patching.edits import Edit

_COMPLETION = "entrypoints.openai.completion.serving:OpenAIServingCompletion"
_STREAM = f"{_COMPLETION}.completion_stream_generator"
_WHOLE = f"{_COMPLETION}.request_output_to_completion_response"
_CONTRACT = "response-contract"

SERVED_FAULTS = {
    # As in https://github.com/vllm-project/vllm/issues/7111
    "hang-up-aborts-one-prompt": (
        _CONTRACT,
        Edit(
            "utils.async_utils:merge_async_iterators",
            "for f, (_, it) in awaits.items():",
            "for f, (_, it) in list(awaits.items())[:1]:",
        ),
    ),
    "hang-up-in-a-render-is-ignored": (
        _CONTRACT,
        Edit("entrypoints.serve.utils.api_utils:with_cancellation", "task.cancel()", "pass"),
    ),
    "prompts-share-a-choice": (
        _CONTRACT,
        Edit(_STREAM, "output.index + prompt_idx * num_choices", "output.index"),
    ),
    "stream-restarts-its-offsets": (
        _CONTRACT,
        Edit(_STREAM, "initial_text_offset=", "initial_text_offset=0 * "),
    ),
    "usage-counts-one-prompt": (
        _CONTRACT,
        Edit(_WHOLE, "num_prompt_tokens += len(", "num_prompt_tokens = len("),
    ),
    "whole-answer-raises": (
        _CONTRACT,
        Edit(_WHOLE, "usage = UsageInfo(", "{}[0]; usage = UsageInfo("),
    ),
    "server-keeps-each-request": (
        "returns-to-rest",
        Edit(
            f"{_COMPLETION}.render_completion_request",
            "error_check_ret = await",
            "vars(self).setdefault('seen', []).append(1); error_check_ret = await",
        ),
    ),
    "load-is-never-lowered": (
        "accounting",
        Edit("entrypoints.serve.utils.api_utils:decrement_server_load", "-= 1", "-= 0"),
    ),
}
