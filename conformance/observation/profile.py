"""What an engine has resolved its settings to, as far as the checks and the search need it."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from conformance.observation.facts import Image, tokens_of_distinct

# The kinds of connector. Each names a model in `conformance.check.transfers`.
OFFLOADING, SCRIPTED, ANY_CONNECTOR = "offloading", "scripted", "connector"
PAIRED = "paired"
SCRIPTED_CONNECTOR = "ScriptedConnector"  # the class of the kind `SCRIPTED`


class Checkpoints(NamedTuple):
    """Where, inside one prefill, a Mamba layer can save its state."""

    grid: int  # a checkpoint is a multiple of this
    start_grid: int  # so must the prefill's start be, and at least this far before it
    stride: int  # and the distance between the two
    drops_one: bool = False  # it comes a place earlier, for a drafter that cannot use the last
    are_ordered: bool = False  # each by the scheduler. The worker then has no rule of its own


class Group(NamedTuple):
    """A cache group: layers that share a block table."""

    kind: str  # it names a model in `conformance.check.caches`
    block_size: int
    details: Any = None  # what only that model reads


class Pairing(NamedTuple):
    """How a prefill engine hands requests to a decode engine. Times are in seconds."""

    pushes: bool
    lease: int
    timeout: int  # the longest of all


class Limits(NamedTuple):
    """What an operator has set the scheduler to stay within. 0 where there is no limit."""

    tokens: int = 0  # in one step
    chunk: int = 0  # of one request, in a step that it shares
    running: int = 0
    watermark: int = 0  # in blocks
    admits_whole_prompts: bool = False  # only those that the free blocks could hold
    loads_in_a_step: int = 0
    loads_in_flight: int = 0
    keeps_images_whole: bool = False
    queued: int = 0  # requests that the async front has open


class Feature(StrEnum):
    """What not every engine can do. Each value completes "this engine lacks ..."."""

    PRIORITY = "request priorities"
    LATE_STOP = "a way to force a stop token after the first position"
    RESUMABLE = "resumable requests"
    CACHE_RESET = "a prefix cache to reset"
    PAUSE = "pausing"
    SLEEP = "sleeping, which takes V1, and on a GPU enable_sleep_mode = true"
    DEEP_SLEEP = "sleep at level 2, which on a GPU would lose the weights"
    METHODS = "other methods to call, which take V1"
    PARAMS = "plain request fields, which take V1"
    STATISTICS = "statistics, which take V1 and disable_log_stats = false"
    ROUTING = "cache events that we follow, which take kv_events_config and prefix caching"
    CENSUS = "the objects and settings that we know, which take V1"
    SALT = "cache salts"
    ADAPTERS = "LoRA adapters, which take V1 and enable_lora = true"
    SCRIPT = 'the scripted connector, which takes kv_connector = "ScriptedConnector"'
    FAILING_COPIES = "copies that fail, which take kv_offloading_size, on sim or cpu"
    PAIR = 'a prefill engine, which takes kv_connector = "NixlConnector" or "NixlPushConnector"'
    RANKS = "data-parallel ranks, which take data_parallel_size"
    MESSAGES = "messages between engines, which take a prefill engine or data-parallel ranks"
    ONE_CORE = "a single core, without which a request is neither held nor aborted in mid-step"
    HELD_TRANSFERS = "transfers that a trace ends, which take ScriptedConnector or one of NIXL's"
    IMAGES = "images, which take V1 and qwen3.5, or on sim any model that has an encoder"
    TEXT = "stop strings and grammars, which take V1, a preset and skip_tokenizer_init = false"
    EMBEDS = "prompt embeddings, which take V1 and enable_prompt_embeds = true"
    POOLING = 'pooling, which takes V1 and runner = "pooling"'
    SAMPLING = "sampling, since it pools"
    PENALTIES = "penalties, which take V1"
    CACHE_EVENTS = "cache events for a request's hits, which take V1 and kv_events_config"
    CACHE_SKIP = "requests that skip the prefix cache, which take V1"
    OUTPUT_KINDS = "outputs other than cumulative ones"
    STREAMS = "streams, which only V1's async and http fronts have"
    HTTP = "a server's routes, which only the http front has"
    SPEECH = 'a model that says what it is told, which takes sim and tokenizer = "mixed"'
    LOGPROBS = "a model that computes logprobs"
    STEADY_LOGPROBS = "steady logprobs: rounding picks among its experts, unless dtype is float32"
    TRUE_STATE = "true state in what is loaded, since the scripted connector loads zeros"
    TURNS = "an order of scheduling that we model, which takes V1"
    PROVENANCE = "a cache layout that the shadow memory models"


class Profile(NamedTuple):
    """What an engine resolved its settings to."""

    block_size: int
    max_model_len: int
    max_num_seqs: int
    token_budget: int
    chunk: int  # the most prompt tokens that a request gets in one step
    blocks: int
    slots: int  # Mamba slots or worker rows
    groups: tuple[Group, ...]
    features: frozenset[Feature]
    pending_table: str  # what vLLM calls its table of finished IDs
    lookahead: int = 0  # tokens that a step may reserve beyond the ones it computes
    chunks_prompts: bool = False
    steps_per_decision: int = 1
    reserves_prompt: bool = False  # a whole prompt's blocks are taken before its first chunk
    in_flight: int = 1  # decisions that may be outstanding at once
    matches_inside_blocks: bool = False  # a prefix hit may end within a block
    match_unit: int = 0  # and then at a multiple of this
    # A client that reads gets sampled tokens once it is owed this many. 0 where we see no samples.
    stream_interval: int = 0
    tolerance: float = 0.0  # for logprobs, at the model's precision
    # Requested settings that the engine lacks or changed, each with what became of it.
    altered: tuple[tuple[str, str], ...] = ()
    connector: str = ""  # its kind
    pairing: Pairing | None = None
    copies_take_time: bool = False  # on the clock, and not in steps
    fails_bad_loads: bool = False  # and does not compute them
    workers: int = 1
    ranks: int = 1  # of data parallelism
    wave_interval: int = 0  # the steps after which they agree whether to go on. 0 with no waves
    policy: str = ""  # of scheduling, where we follow it
    limits: Limits = Limits()
    reorders_queue: bool = False  # by what is cached
    lets_requests_rest: bool = False  # a running one may be left out of a decision on purpose
    holds_admissions_back: bool = False  # on purpose, though there is room
    caches_prefixes: bool = False
    caches_answers: bool = False  # every group keeps what a hit needs at an answer's last block end
    key_lookahead: int = 0  # a block's key has so many of the tokens after it, for a head's sake
    zeroes_blocks: bool = False  # before attention takes over one that held a Mamba state
    retention: int = 0  # Mamba and windowed groups keep what a hit needs at each multiple of this
    host_blocks: int = 0  # what offloading has room for, if it stores each block singly and at once
    offloads_tails: bool = False  # a prompt's last part of a block too, to a `match_unit`
    has_drafter_cache: bool = False
    has_delta_net: bool = False
    schedules_ahead: bool = False  # by async scheduling
    makes_up_tokens: bool = False  # by `MadeUpTokens`
    speculates: bool = False
    always_drafts: bool = False  # each step that samples leaves drafts for the next
    trims_at_stop_string: bool = False  # the tokens that one step sampled past it
    has_mtp_head: bool = False
    fits_eagle_head: bool = False  # ours
    model_has_tokenizer: bool = False  # ours, whether or not it is loaded
    model_takes_adapters: bool = False
    max_adapters: int = 0  # in one batch
    renders_images: bool = False  # so vLLM finds their places, by their placeholders
    hashes_images: bool = True  # or it takes two copies of one for two images
    may_refuse: bool = False  # a lawful request, under a limit or a setting that is new to us
    methods: tuple[str, ...] = ()  # those of its front that a trace may call
    paths: frozenset[str] = frozenset()  # of its server
    # In images' tokens: what the encoder's cache holds, and what one step may encode.
    encoder_cache: int = 0
    encoder_budget: int = 0

    @property
    def offloads(self) -> bool:
        return self.connector == OFFLOADING

    @property
    def pools(self) -> bool:
        return Feature.POOLING in self.features

    @property
    def longest_prompt(self) -> int:
        """One that is answered in tokens must leave room for the first."""
        return self.max_model_len - (not self.pools)

    @property
    def largest_image(self) -> int:
        return min(self.encoder_cache, self.encoder_budget)

    def admits_images(self, images: Iterable[Image]) -> bool:
        """A prompt that is not chunked needs all of its images at once."""
        if self.chunks_prompts:
            return True
        tokens = tokens_of_distinct(images) if self.hashes_images else sum(i.tokens for i in images)
        return tokens <= self.largest_image

    def admits(self, prompt: int) -> bool:
        return 0 < prompt <= self.longest_prompt
