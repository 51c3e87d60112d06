"""The constants whose values `export` supplies when it writes a file."""

from collections.abc import Collection
from typing import Any

FINDING: dict[str, str]
KIND: str
CAUSE: str
CHECK_USES: Collection[str]  # the names in the check, those of its functions included

V0: bool
IS_ASYNC: bool
OFFLOADS: bool
SETTINGS: dict[str, Any]
ENVIRONMENT: dict[str, str]
MODEL_CONFIG: dict[str, Any] | None
REDRAWS_WEIGHTS: bool
SIZES: list[str]  # the settings that vLLM must not change
PENDING_TABLE: str

ASKED: Collection[str]  # the optional fields of the trace's requests
FOLLOWS_OUTPUTS: bool
PAUSES: bool
LOGPROBS: bool
STOPS_LATE: bool
STOP_TOKEN: int
LAST_ID: str
PATIENCE: int
REACHES_END: bool

# For a scheduler alone.
TOKEN: int
IN_FLIGHT: int
DRAFTS: int
ACCEPTS_DRAFTS: bool
HASH_BLOCK_SIZE: int  # 0 with no prefix caching
INDEXES_OUTPUT: bool

# For one check each.
RAISED: tuple[str, str]
OWNER: str
TABLE: str
TOLERANCES: dict[str, float]
AHEAD: int
STATE_BLOCKS: int
FOR_SESSIONS: int

# For a server.
FLAGS: list[str]
MODEL_FILES: dict[str, str]
STEP_SECONDS: float
TAKES_ON: bool  # any request's response, to other routes
FIELDS: tuple[str, ...]
