"""Beside the engine: each operation, ID, length and optional field is equally likely."""

from random import Random

from conformance.trace.ops import (
    Abort,
    Add,
    Append,
    Finish,
    Pause,
    Prefix,
    ResetPrefixCache,
    Resume,
    Step,
)


def operate(client, seed):
    random = Random(seed)
    for _ in range(5):
        client.do(*_draw(client, random))


def _draw(client, random):
    name, other = random.choices("abcdefgh", k=2)
    call, longest = client.ledger.latest_call.get(name), client.profile.max_model_len - 1
    prompt, max_tokens = random.randint(1, longest), random.randint(1, longest)
    kind = random.choice((Add, Step, Abort, Finish, Append, ResetPrefixCache, Pause, Resume))
    if kind is Add:
        options = {
            "n": min(2, client.profile.max_num_seqs),
            "priority": random.randint(0, 2),
            "stop_after": random.randint(1, max_tokens),
            "prefix": Prefix(other, random.randint(1, prompt)),
            "resumable": True,
        }
        fields = {key: value for key, value in options.items() if random.random() < 0.5}
        fields.pop("n" if "resumable" in fields else "", None)
        return [] if call and call.is_open else [Add(name, prompt, max_tokens, **fields)]
    if kind is Append:
        if not (call and call.add.resumable):
            return []
        room = longest - sum(call.inputs) - (len(call.inputs) + 1) * call.add.max_tokens
        return [Append(name, random.randint(1, room))] if room > 0 else []
    if kind is ResetPrefixCache:
        return [ResetPrefixCache(random.random() < 0.5)]
    return [kind(name) if kind in (Abort, Finish) else kind()]
