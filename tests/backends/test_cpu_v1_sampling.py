"""vLLM's sampling interfaces work on the cpu backend."""

import pytest
from v1_engine import generate, prompt, running, scheduler_of, tokens_of

PROMPT = prompt(7)


def sample(engine, **sampling):
    return tokens_of(generate(engine, [PROMPT], **sampling)[0])


class TestSampling:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine():
        with running("mamba2", async_scheduling=True) as engine:
            yield engine

    def test_a_seed_repeats_and_children_differ(self, engine):
        def children():
            (output,) = generate(engine, [PROMPT], temperature=1.5, seed=7, n=3)
            return sorted(tuple(child.token_ids) for child in output.outputs)

        first = children()
        assert len(set(first)) == 3
        assert children() == first

    def test_allowed_tokens(self, engine):
        assert set(sample(engine, allowed_token_ids=[10, 11], temperature=1.0)) <= {10, 11}

    def test_a_biased_stop_token_comes_as_soon_as_it_may(self, engine):
        tokens = sample(engine, logit_bias={9: 100.0}, stop_token_ids=[9], min_tokens=3)
        assert tokens.index(9) == 3 == len(tokens) - 1

    @pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
    def test_the_narrowest_choice_is_greedy(self, engine, narrowing):
        assert sample(engine, temperature=1.0, **narrowing) == sample(engine)

    def test_penalties(self, engine):
        choice = {"allowed_token_ids": [10, 11], "max_tokens": 6}
        assert sample(engine, frequency_penalty=-2.0, **choice) != sample(
            engine, frequency_penalty=2.0, **choice
        )


@pytest.mark.parametrize("caching", [False, True])
def test_ngram_speculation_changes_nothing(caching):
    # With two tokens to choose from, some drafts are right and some are wrong.
    sampling = {"allowed_token_ids": [10, 11], "max_tokens": 24}
    prompts = [[10, 11, 11, 10, 10, 11], PROMPT]
    ngram = {
        "method": "ngram",
        "num_speculative_tokens": 2,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
    with running("nemotron-h") as engine:
        plain = generate(engine, prompts, **sampling)
    with running("nemotron-h", enable_prefix_caching=caching, speculative_config=ngram) as engine:
        scheduler, steps = scheduler_of(engine), []
        schedule = scheduler.schedule
        scheduler.schedule = lambda *args, **kwargs: steps.append(1) or schedule(*args, **kwargs)
        speculated = generate(engine, prompts, **sampling)
    assert list(map(tokens_of, speculated)) == list(map(tokens_of, plain))
    assert 24 / 3 < len(steps) < 24
