"""The ways of sampling and stopping that the fuzzer relies on."""

import pytest
import v0_engine as v0

PROMPTS = v0.prompts_of(5)


@pytest.fixture(scope="module")
def engine():
    return v0.start()


def sample(engine, **sampling):
    return v0.tokens_of(v0.generate(engine, PROMPTS, **sampling))[0]


def test_a_seed_decides_the_tokens(engine):
    first, again, other = (sample(engine, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_stop_token(engine):
    first = sample(engine)[0]
    assert sample(engine, stop_token_ids=[first]) == [first]


def test_min_tokens_delays_the_stop_token(engine):
    first = sample(engine)[0]
    tokens = sample(engine, stop_token_ids=[first], min_tokens=4)
    assert len(tokens) > 4
    assert first not in tokens[:4]


def test_logits_processor(engine):
    def favour_nine(_generated, logits):
        logits[9] += 1000
        return logits

    try:
        tokens = sample(engine, max_tokens=3, logits_processors=[favour_nine])
    except ValueError as refusal:
        if "Logits processors are not supported" not in str(refusal):
            raise
        pytest.skip("this release refuses logits processors")
    assert tokens == [9, 9, 9]
