"""Clients of a real `vllm serve`, which send what a trace's clients sent."""

import asyncio
import json
from typing import Any

import httpx
import openai

from conformance.export.parts.given import STEP_SECONDS, TAKES_ON


class Clients:
    def __init__(self, url: str, attempt: int) -> None:
        self.api = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)
        self.attempt = attempt
        self.tasks: dict[str, asyncio.Task[Any]] = {}
        self.replies: list[list[Any]] = []  # a stream's events, or a list of the one whole answer
        self.failures: list[str] = []

    def send(self, name: str, path: str, body: dict[str, Any], then: tuple[str, ...] = ()) -> None:
        # Each try begins with nothing in the prefix cache.
        body = {**body, "cache_salt": f"{self.attempt}-{body.get('cache_salt')}"}
        self.tasks[name] = asyncio.create_task(self.converse(path, body, then))

    async def converse(self, path: str, body: dict[str, Any], then: tuple[str, ...]) -> Any:
        reply = await self.post(path, body)
        if TAKES_ON and reply and len(then) == 2:
            tokens_in = reply[0][0] if isinstance(reply[0], list) else reply[0]
            generated = await self.post(then[0], tokens_in)
            reply = await self.derender(then[1], body, tokens_in["token_ids"], generated)
        return reply

    async def derender(self, path: str, asked: Any, prompt: list[int], generated: Any) -> Any:
        is_chat, chunks, state = "messages" in asked, [], None
        body = {"model": asked["model"], "chat_request" if is_chat else "completion_request": asked}
        if not asked.get("stream"):
            whole = {"generate_response": generated[0], "prompt_token_ids": prompt}
            several = {"generate_responses": generated, "prompt_token_ids": [prompt]}
            return await self.post(path, body | (whole if is_chat else several))
        for chunk in generated:
            more = {"generate_chunk": chunk, "stream_state": state, "prompt_token_ids": prompt}
            (reply,) = await self.post(path, {**body, **more, "stream": True})
            state = reply["stream_state"]
            chunks.append(reply["chunk"])
        return chunks

    async def post(self, path: str, body: dict[str, Any]) -> list[Any]:
        try:
            text = (await self.api.post(path, body=body, cast_to=httpx.Response)).text
        except openai.APIStatusError as error:
            self.failures += [f"status {error.status_code}"] * (error.status_code == 500)
            return []
        except openai.APIConnectionError:
            self.failures.append("a response that was cut off")
            return []
        data = [line[5:] for line in text.split("\n") if line.startswith("data:")] or [text]
        self.replies.append(reply := [json.loads(each) for each in data if each != " [DONE]"])
        for told in (each["error"] for each in reply if each.get("error")):
            self.failures += ["an error in its stream"] * (told.get("code", 500) == 500)
        return reply

    async def get(self, path: str) -> str:
        return str((await self.api.get(path, cast_to=httpx.Response)).text)

    async def step(self, times: int) -> None:
        """A real server steps when it likes, so each try waits a little longer."""
        await asyncio.sleep(times * STEP_SECONDS * (1 + self.attempt) / 5)

    async def finish(self, *names: str) -> None:
        if tasks := [self.tasks[name] for name in names or self.tasks]:
            await asyncio.wait(tasks, timeout=1000 * STEP_SECONDS)

    def hang_up(self, name: str) -> None:
        self.tasks[name].cancel()
