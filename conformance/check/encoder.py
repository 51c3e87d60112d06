"""The worker's cache of encoder outputs, worked out from what the worker was sent."""

from typing import NamedTuple

from conformance.observation.events import Executed
from conformance.observation.facts import Image


class Missing(NamedTuple):
    """A step computes tokens of an image whose output the worker does not have."""

    name: str
    image: Image
    was_encoded: bool  # ever


class Encoding(NamedTuple):
    """What one execution came to."""

    missing: list[Missing]
    encoded: int  # tokens
    held: int
    is_any_reused: bool


class EncoderCache:
    def __init__(self) -> None:
        self._images: dict[str, list[tuple[str, Image]]] = {}  # each request's, under vLLM's keys
        self._outputs: dict[str, tuple[Image, str]] = {}  # and the request that it was encoded for
        self._ever_encoded: set[str] = set()

    def admit(self, name: str, keys: tuple[str, ...], images: tuple[Image, ...]) -> None:
        self._images[name] = list(zip(keys, images, strict=True))

    def forget(self, name: str) -> None:
        self._images.pop(name, None)

    def clear(self) -> None:
        self._outputs.clear()

    def play(self, execution: Executed) -> Encoding:
        for key in execution.dropped_images:
            self._outputs.pop(key, None)
        encoded, missing, is_any_reused = 0, [], False
        for name, index in execution.encoded:
            key, image = self._images[name][index]
            self._outputs[key] = image, name
            self._ever_encoded.add(key)
            encoded += image.tokens
        for work in execution.work:
            for key, image in self._images.get(work.name, ()):
                if work.start < image.end and image.at < work.start + work.length:
                    found, encoded_for = self._outputs.get(key, (None, work.name))
                    if found is None or found.name != image.name:
                        missing.append(Missing(work.name, image, key in self._ever_encoded))
                    is_any_reused |= encoded_for != work.name
        held = sum(image.tokens for image, _ in self._outputs.values())
        return Encoding(missing, encoded, held, is_any_reused)
