"""Which connectors a deployment has, learnt with nothing imported or allocated that it names."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from conformance.drive.served import Connector
from conformance.errors import BadInput
from conformance.observation.profile import SCRIPTED_CONNECTOR
from conformance.trace.model import Settings

_MULTI, _OPTIONS, _FOREIGN = (
    "MultiConnector",
    "kv_connector_extra_config",
    "a connector that is not vLLM's",
)
# Any other text among a connector's options may be a module, an address or a password.
_WORDS = ("push", "pull", "lru", "arc")


def harmless(transfer: Any) -> Any:
    """A `KVTransferConfig` with vLLM's own names, and with numbers and switches alone."""
    policy = transfer.kv_load_failure_policy
    return KVTransferConfig(**_harmless(vars(transfer)), kv_load_failure_policy=policy)


def _harmless(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(extra := given.get(_OPTIONS) or {}, dict):
        raise BadInput("--kv-transfer-config: a connector and its options must be tables")
    name, role = given.get("kv_connector"), given.get("kv_role")
    if given.get("kv_connector_module_path") or name not in (None, *KVConnectorFactory._registry):
        name = _FOREIGN
    options = {key: _without_text(value) for key, value in extra.items()}
    options = {key: value for key, value in options.items() if value is not None}
    if name == _MULTI:
        if not isinstance(children := extra.get("connectors"), list):
            raise BadInput("--kv-transfer-config: MultiConnector takes a list of connectors")
        options["connectors"] = list(map(_harmless, children))
    role = role if role in ("kv_producer", "kv_consumer") else "kv_both"
    return {"kv_connector": name, "kv_role": role, _OPTIONS: options}


def _without_text(value: object) -> object:
    if isinstance(value, int | float) or value in _WORDS:
        return value
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return True  # to vLLM, any text that is not empty is true
    return int(value) if isinstance(value, str) and value.isdecimal() else None


@contextmanager
def standing_in_for_missing() -> Iterator[None]:
    """vLLM asks a connector's class what it supports, as it resolves a config."""
    own = KVConnectorFactory.get_connector_class

    def class_of(transfer: Any) -> Any:
        with suppress(ImportError, ValueError):
            return own(transfer)
        return vars(import_module("conformance.backends.scripted_connector"))[SCRIPTED_CONNECTOR]

    with patch.object(KVConnectorFactory, "get_connector_class", class_of):
        yield


def connectors_in(transfer: Any) -> Iterator[Connector]:
    """Of a resolved config."""
    options: Settings = transfer.kv_connector_extra_config
    if transfer.kv_connector == _MULTI:
        children: Any = options["connectors"]
        for child in children:
            yield from connectors_in(KVTransferConfig(**child))
    elif transfer.kv_connector:
        names = set()
        with suppress(ImportError, ValueError):
            # An option may choose the class, and a subclass has its parents' bugs.
            names = {
                each.__name__ for each in KVConnectorFactory.get_connector_class(transfer).mro()
            }
            names &= KVConnectorFactory._registry.keys()
        yield Connector(transfer.kv_connector, frozenset(names), transfer.kv_role, options)
