"""Beside the engine: waves of HTTP requests that share their steps, so that many are tried."""

from conformance.observation.calls import ABORT_ALL
from conformance.search.client import Client
from conformance.search.shapes import PICKS, Manner, Shape
from conformance.trace.ops import STEP, Finish, Pause, Read, Release, Resume

_WAVES, _LARGEST_WAVE = 5, 13
REQUESTS = _WAVES * _LARGEST_WAVE


def send_waves(client: Client) -> None:
    random, profile = client.run.focus.random, client.profile
    for wave in range(_WAVES):
        names = []
        for place in range(min(_LARGEST_WAVE, 2 * profile.max_num_seqs + 1)):
            shape = Shape(
                random.randrange(PICKS), random.randrange(PICKS), id=f"wave{wave}-{place}"
            )
            prompt = random.choice((1, 2, 5, profile.block_size + 1, profile.chunk + 1))
            names.append(client.add(shape, prompt=prompt).id)
        client.step(random.choice((0, 1, 1, 2, 4)))
        if (mishap := random.random()) < 0.2:
            client.do(Pause(ABORT_ALL, generation=True), STEP, STEP, Resume())
        elif mishap < 0.5:
            for name in random.sample(names, 2):
                client.abort(name, Manner(hang_up=random.random() < 0.5))
        for name in filter(client.is_open, names):
            client.do(Release(name), Finish(name), Read(name))
