"""Drive a prefill and a decode engine in one process, and be the proxy in front of them."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import count
from typing import Any, cast

from vllm import envs
from vllm.distributed.kv_transfer import kv_transfer_state

from conformance.backends import nixl
from conformance.backends.nixl.network import NETWORK
from conformance.drive.setup import Setup
from conformance.drive.v1.sync_front import SyncAdapter
from conformance.observation.events import CopyBegun, CopyEnded
from conformance.observation.profile import PAIRED, Feature, Pairing
from conformance.observation.snapshot import Snapshot
from conformance.observation.tokens import Tokens
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.ops import Add, DelayMessages, DeliverMessages, Op, Transfer, Wait

_PORTS = {True: 5600, False: 5601}  # they only tell the two apart: no socket is opened
# With these, one engine could keep the other waiting for as long as the trace likes.
_LACKING = {Feature.RESUMABLE, Feature.PAUSE, Feature.SLEEP}


def start_pair(setup: Setup, base: dict[str, object], options: WorkerOptions) -> "PairedAdapter":
    """Gives the decode engine."""
    nixl.install()
    with ExitStack() as lasting:
        lasting.enter_context(nixl.required_layout())
        prefill = PairedAdapter(setup, base, options, prefills=True)
        lasting.callback(prefill.close)
        # vLLM keeps one worker's connector for a process, and a new worker would end it.
        kv_transfer_state._KV_CONNECTOR_AGENT = None
        decode = PairedAdapter(setup, base, options, prefills=False)
        decode.peer, prefill.peer, decode.lasting = prefill, decode, lasting.pop_all()
    return decode


class PairedAdapter(SyncAdapter):
    """One of the two. The decode engine empties and closes both."""

    peer: "PairedAdapter"

    def __init__(
        self, setup: Setup, base: dict[str, object], options: WorkerOptions, prefills: bool
    ) -> None:
        self._prefills, self.lasting = prefills, ExitStack()
        self._for_decode: dict[str, Any] = {}  # each prefilled request's `kv_transfer_params`
        self._dispatches = count()
        envs.VLLM_NIXL_SIDE_CHANNEL_PORT = _PORTS[prefills]
        transfer = dict(cast(dict[str, object], setup.settings["kv_transfer_config"]))
        transfer["kv_role"] = "kv_producer" if prefills else "kv_consumer"
        transfer.pop("engine_id", None)
        settings = setup.settings | {"kv_transfer_config": transfer}
        super().__init__(setup._replace(settings=settings), base, options)
        features = self.profile.features - _LACKING | {
            Feature.PAIR,
            Feature.MESSAGES,
            Feature.HELD_TRANSFERS,
        }
        pairing = _pairing(self._core.scheduler.connector.connector_scheduler)
        self.profile = self.profile._replace(connector=PAIRED, pairing=pairing, features=features)

    def turn_to(self, engine: int) -> "PairedAdapter":
        side = self if engine == self._prefills else self.peer
        side._take_the_process()
        return side

    def _take_the_process(self) -> None:
        runner = self._core.model_executor.driver_worker.worker.model_runner
        kv_transfer_state._KV_CONNECTOR_AGENT = runner.kv_connector.kv_connector
        envs.VLLM_NIXL_SIDE_CHANNEL_PORT = _PORTS[self._prefills]

    def reset(self) -> Snapshot:
        if not self._prefills:
            self.peer.reset()
        self._take_the_process()
        self._for_decode.clear()
        self._dispatches = count()
        empty = super().reset()
        NETWORK.clear()
        return empty

    def close(self) -> None:
        self._take_the_process()
        super().close()
        self.lasting.close()

    def _call(self, op: Op, tokens: Tokens) -> None:
        match op:
            case Transfer():
                for copy in NETWORK.end_copies(op.id, op.fails):
                    pairs = {tuple(map(self._block_of, ends)): None for ends in copy.pieces}
                    self.events.append(CopyEnded(op.id, cast(Any, tuple(pairs)), op.fails))
            case Wait():
                NETWORK.now += op.seconds
            case DelayMessages():
                NETWORK.is_delaying = True
            case DeliverMessages():
                NETWORK.deliver(op.lost)
            case _:
                super()._call(op, tokens)
        NETWORK.catch_up()
        self.events += (CopyBegun(copy.client_id) for copy in NETWORK.begun)
        NETWORK.begun.clear()

    def _block_of(self, piece: Any) -> int:
        """A kernel's blocks may be smaller than the scheduler's."""
        return int(piece.block * self.profile.blocks // piece.blocks)

    def _params_for(self, add: Add) -> Any:
        params = super()._params_for(add)
        if add.prefill and self._prefills:
            roles: dict[str, object] = {"do_remote_decode": True, "do_remote_prefill": False}
            if self.profile.pairing and self.profile.pairing.pushes:
                # vLLM pairs the two halves by this, which a proxy makes up for each dispatch.
                pairing = {"transfer_id": f"transfer-{next(self._dispatches)}"}
                roles |= pairing
                self._for_decode[add.id] = self._before_any_answer(add) | pairing
            params.extra_args = (params.extra_args or {}) | {"kv_transfer_params": roles}
        elif add.prefill and (handed := self.peer._for_decode.pop(add.id, None)):
            params.extra_args = (params.extra_args or {}) | {"kv_transfer_params": handed}
        return params

    def _before_any_answer(self, add: Add) -> dict[str, object]:
        """To push, both engines get the request at once. A proxy knows only where they are."""
        own = self._core.scheduler.connector.connector_scheduler
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_engine_id": own.engine_id,
            "remote_host": own.side_channel_host,
            "remote_port": own.side_channel_port,
            "remote_request_id": add.id,
            "tp_size": 1,
            "pp_size": 1,
        }

    def _note_outputs(self, request_outputs: Iterable[Any]) -> None:
        super()._note_outputs(request_outputs := list(request_outputs))
        for output in request_outputs if self._prefills else ():
            if params := output.kv_transfer_params:
                # They reach the other engine over HTTP.
                self._for_decode.setdefault(output.request_id, json.loads(json.dumps(params)))


def _pairing(connector: Any) -> Pairing:
    pushes, lease = connector._TRANSFER_MODE == "push", int(connector._kv_lease_duration)
    limits = [lease, connector._push_registration_timeout if pushes else 0]
    limits.append(connector.decoder_kv_blocks_ttl * connector.is_bidirectional_kv_xfer_enabled)
    return Pairing(pushes, lease, int(max(limits)))
