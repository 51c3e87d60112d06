"""In the engine server: send a trace's requests to `vllm serve`, and keep what a client sees."""

import base64
import http.client
import io
import json
import pickle
import select
from pathlib import Path

from PIL import Image

from conformance.backends import cpu_v1, models, sim
from conformance.observation.tokens import STOP_TOKEN
from conformance.trace.ops import Abort, Add, Finish, Step, tokens_of
from tests.measure.http_server import HOST, serving, wait_until

# A request that has no answer after so many more steps is taken to have none.
_SPARE_STEPS = 500
# Of the presets: an image's token is four pixels square, and token 8 is this character.
_PIXELS, _FIRST_CHARACTER = 4, 0x4E00
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|image_pad|>' }}{% endfor %}{% endfor %}"
)


class Call:
    def __init__(self, server, name, route, body):
        self.name, self.route, self.body, self.seen = name, route, body, None
        self._connection = http.client.HTTPConnection(HOST, server.port)
        headers = {"Content-Type": "application/json", "X-Request-Id": name}
        self._connection.request("POST", route, json.dumps(body), headers)

    def has_reply(self):
        return self.seen or select.select([self._connection.sock], [], [], 0)[0]

    def read(self):
        if not self.seen:
            try:
                reply = self._connection.getresponse()
                self.seen = {"status": reply.status, "body": json.loads(reply.read())}
            except ConnectionError:
                self.seen = {"status": "dropped"}
        return self.seen

    def hang_up(self, status):
        self._connection.close()
        self.seen = self.seen or {"status": status}


class Client:
    def __init__(self, server, pools):
        self._server, self._pacer, self._pools = server, server.pacer, pools
        self.calls, self._latest = [], {}

    def play(self, ops):
        for op in ops:
            match op:
                case Add():
                    for add in op.singles():
                        prompt = self._prompt_of(add)
                        self._latest[add.id] = (
                            self.send(*_request(add, prompt, self._pools)),
                            prompt,
                        )
                case Step():
                    for _ in range(op.times):
                        self._pacer.step(self._server.has_ended)
                case Finish() if op.id in self._latest:
                    self.finish(self._latest[op.id][0])
                case Abort() if op.id in self._latest:
                    self._hang_up(self._latest[op.id][0])
        for call in self.calls:
            self.finish(call)

    def send(self, route, body):
        self.calls.append(call := Call(self._server, f"call{len(self.calls)}x", route, body))
        wait_until(lambda: self._pacer.arrivals(call.name) >= body.get("n", 1) or call.has_reply())
        return call

    def finish(self, call):
        for _ in range(call.body.get("max_tokens", 0) + _SPARE_STEPS):
            if call.has_reply() or not self._pacer.is_live(call.name):
                call.read()
                return
            self._pacer.step(self._server.has_ended)

    def seen(self):
        for call in self.calls:
            call.hang_up("no answer")
        return {"calls": [c.seen for c in self.calls], "healthy": self._server.is_healthy()}

    def _hang_up(self, call):
        if not self._pacer.is_live(call.name):
            call.read()
        call.hang_up("hung up")
        wait_until(lambda: not self._pacer.is_live(call.name) or self._server.has_ended())

    def _prompt_of(self, add):
        shared = ()
        if add.prefix:
            of, length = add.prefix.of, add.prefix.tokens
            if of in self._latest:
                call, shared = self._latest[of]
                if call.seen and call.seen["status"] == 200 and not self._pools:
                    shared += tuple(call.seen["body"]["choices"][0]["token_ids"])
            shared = shared[:length] + tokens_of(of, length)[len(shared) :]
        return shared + add.own_tokens()[len(shared) :]


def _request(add, prompt, pools):
    if pools:
        task = "token_embed" if add.per_token else "embed"
        return "/pooling", {"input": prompt, "task": task, "priority": add.priority}
    body = {"max_tokens": add.max_tokens, "priority": add.priority, "n": add.n, "seed": 0}
    body |= {"temperature": float(add.n > 1), "ignore_eos": True, "return_token_ids": True}
    if add.stops_at:
        body |= {"stop_token_ids": [STOP_TOKEN], "logit_bias": {STOP_TOKEN: 100}}
        body |= {"min_tokens": add.stops_at - 1}
    if add.reports_hits:
        body["vllm_xargs"] = {"kv_cache_report_mode": "full"}
    if add.images:
        message = {"role": "user", "content": list(_parts(add.images, prompt))}
        return "/v1/chat/completions", {**body, "messages": [message]}
    return "/v1/completions", {**body, "prompt": prompt}


def _parts(images, prompt):
    def text(tokens):
        return {"type": "text", "text": "".join(chr(_FIRST_CHARACTER + each) for each in tokens)}

    end = 0
    for image in images:
        yield text(prompt[end : image.at])
        picture = Image.new("RGB", (_PIXELS * image.tokens, _PIXELS), image.id)
        picture.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        yield {"type": "image_url", "image_url": {"url": url}}
        end = image.end
    yield text(prompt[end:])


def _arguments(trace, settings, backend):
    given = models.engine_args(trace.model, with_tokenizer=True) | settings
    given |= (sim if backend == "sim" else cpu_v1).ENGINE_ARGS
    adds = [op for op in trace.ops if isinstance(op, Add)]
    if any(add.per_token for add in adds):
        # A server offers one pooling task.
        given["pooler_config"] = {"task": "token_embed"}
    if sizes := [image.tokens for add in adds for image in add.images]:
        size = {"shortest_edge": _PIXELS**2, "longest_edge": _PIXELS**2 * max(sizes)}
        given |= {"chat_template": _CHAT_TEMPLATE, "mm_processor_kwargs": {"size": size}}
    return given


def main(folder):
    """What clients see of the release, of the release with the fix, and of a plain server."""
    trace, backend, edits, plain = pickle.loads(Path(folder, "job").read_bytes())
    pools, computes, seen = trace.engine.get("runner") == "pooling", backend != "sim", {}
    for name, changes in (("stock", ()), ("fixed", edits)):
        with serving(_arguments(trace, trace.engine, backend), changes, computes) as server:
            (client := Client(server, pools)).play(trace.ops)
            seen[name] = client.seen()
    if computes:
        with serving(_arguments(trace, plain, backend), (), computes) as server:
            alone = Client(server, pools)
            for call in client.calls:
                alone.finish(alone.send(call.route, call.body))
            seen["alone"] = alone.seen()
    Path(folder, "seen").write_text(json.dumps(seen))
