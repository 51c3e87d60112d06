"""Mixed traffic through the `openai` client. It runs under vLLM's interpreter."""

import argparse
import asyncio
import base64
import io
import json
from collections import Counter
from contextlib import suppress
from random import Random

import openai

_RARE = [
    {"structured_outputs": {"choice": ["yes", "no"]}},
    {"structured_outputs": {"regex": "[ab]{1,9}"}},
    {"use_beam_search": True},
    {"prompt_logprobs": 1},
    {"min_tokens": 1, "ignore_eos": True},
    {"priority": 1},
    {"priority": -1},
    {"request_id": "the same"},
    {"truncate_prompt_tokens": 3},
]
# Each is a round of routes that leaves the server serving.
_OPERATIONS = [
    ["reset_prefix_cache"],
    ["reset_prefix_cache?reset_running_requests=true"],
    ["reset_prefix_cache?reset_external=true"],
    ["reset_encoder_cache"],
    *([f"pause?mode={mode}", "resume"] for mode in ("abort", "wait", "keep")),
    ["pause?mode=keep&clear_cache=false", "resume"],
    *([f"sleep?level={level}", "wake_up"] for level in (0, 1)),
]


class Traffic:
    def __init__(self, client, model, given):
        self._client, self._model, self._given = client, model, given
        self._random = Random(given.seed)
        self._earlier = [self._tokens(given.prompt // 2) for _ in range(3)]
        self.outcomes = Counter()

    def _tokens(self, count):
        return [self._random.randrange(8, 256) for _ in range(count)]

    def _completion(self):
        random, longest = self._random, self._given.prompt
        earlier = random.choice(self._earlier)
        shared = earlier[: random.choice((0, len(earlier), random.randint(0, len(earlier))))]
        prompt = (shared + self._tokens(random.randint(1, longest // 2)))[:longest]
        self._earlier = [*self._earlier[-24:], prompt]
        if random.random() < 0.1:
            prompt = self._given.marker[: random.randint(longest // 2, longest)]
        elif random.random() < 0.05:
            prompt = [prompt, self._tokens(3)]
        logprobs = {"logprobs": 2} if random.random() < 0.1 else {}
        return self._client.completions, {"prompt": prompt, **logprobs}

    def _chat(self):
        random = self._random
        text = f"{self._given.marker} {random.randrange(30)}"
        parts = [{"type": "text", "text": text}]
        for _ in range(random.randint(1, 2) * self._given.images):
            parts.append({"type": "image_url", "image_url": {"url": _image(random.randrange(12))}})
        return self._client.chat.completions, {"messages": [{"role": "user", "content": parts}]}

    async def one(self):
        random, given = self._random, self._given
        api, fields = self._chat() if random.random() < given.chat else self._completion()
        extra = {"stop_token_ids": list(range(8, 24))} if random.random() < 0.3 else {}
        if random.random() < 0.1:
            extra["cache_salt"] = f"{given.marker}{random.randrange(2)}"
        if random.random() < 0.1:
            fields["stop"] = ["e", *map(chr, range(0x4E10, 0x4E13))]
        if random.random() < given.rare:
            extra |= random.choice(_RARE)
        model = random.choice([self._model, *given.adapters])
        fields |= {"model": model, "max_tokens": random.randint(1, given.answer), "seed": 0}
        fields |= {"n": random.choice((1, 1, 1, 1, 2)), "extra_body": extra}
        manner = random.choice(("whole", "whole", "stream", "stream", "hang up", "time out"))
        if given.embeddings:
            api, fields = self._client.embeddings, {"model": model, "input": fields["prompt"]}
            manner = random.choice(("whole", "time out"))
        try:
            await self._send(api, fields, manner)
        except openai.APIError as error:
            self.outcomes["failed"] += 1
            self.outcomes[f"{type(error).__name__}: {error}"[:160]] += 1

    async def operate(self):
        while True:
            for route in self._random.choice(_OPERATIONS):
                await asyncio.sleep(self._random.uniform(0, 0.4))
                with suppress(openai.APIError):
                    await self._client.post(f"{self._given.url}/{route}", cast_to=str)
                    self.outcomes["operations"] += 1

    async def _send(self, api, fields, manner):
        if manner == "time out":
            try:
                await asyncio.wait_for(api.create(**fields), self._random.uniform(0, 0.15))
            except TimeoutError:
                self.outcomes["hung up"] += 1
                return
        elif manner == "whole":
            await api.create(**fields)
        else:
            left = self._random.randint(1, 3) if manner == "hang up" else -1
            async with await api.create(**fields, stream=True) as chunks:
                async for _ in chunks:
                    if (left := left - 1) == 0:
                        self.outcomes["hung up"] += 1
                        return
        self.outcomes["answered"] += 1


def _image(number):
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (8, 4 + 4 * (number % 3)), (number * 20, 0, 0)).save(file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


async def main(given):
    client = openai.AsyncOpenAI(base_url=f"{given.url}/v1", api_key=given.marker, max_retries=0)
    traffic = Traffic(client, (await client.models.list()).data[0].id, given)
    numbers = iter(range(given.requests))

    async def user():
        for _ in numbers:
            await traffic.one()

    users = asyncio.gather(*(user() for _ in range(given.users)))
    operator = given.operator and asyncio.create_task(traffic.operate())
    try:
        await asyncio.wait_for(users, given.seconds)
    except TimeoutError:
        traffic.outcomes["the server stopped answering"] += 1
    if operator:
        operator.cancel()
        for route in ("wake_up", "resume"):
            with suppress(openai.APIError):
                await client.post(f"{given.url}/{route}", cast_to=str)
    print(json.dumps(traffic.outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("url")
    parser.add_argument("marker")
    parser.add_argument("requests", type=int)
    for flag, default in {
        "users": 12,
        "prompt": 40,
        "answer": 24,
        "seed": 0,
        "seconds": 2400,
    }.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--chat", type=float, default=0.0, help="the share of chat requests")
    parser.add_argument("--rare", type=float, default=0.0, help="the share with a rare field")
    for flag in ("--images", "--embeddings", "--operator"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--adapters", nargs="*", default=[])
    asyncio.run(main(parser.parse_args()))
