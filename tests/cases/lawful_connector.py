"""A connector that moves nothing, and relies on what vLLM's base class promises it."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base


class Lawful(base.KVConnectorBase_V1):
    """Its worker reports a send as soon as it has seen the request, before that has ended."""

    def __init__(self, config, role, kv_cache_config):
        super().__init__(config, role, kv_cache_config)
        self.sends = config.kv_transfer_config.get_from_extra_config("sends", "never")
        self.calls, self.early, self.ended = [], set(), set()

    def register_kv_caches(self, kv_caches):
        self.calls.append("registered")

    def on_kv_cache_ready(self):
        self.calls.append("ready")

    def start_load_kv(self, forward_context, **_):
        assert self.calls == ["registered", "ready"]

    def get_transfer_results(self, finished_req_ids):
        names = self._get_connector_metadata().names if self.sends != "never" else ()
        return base.KVConnectorTransferResults(finished_sending=set(names))

    def build_connector_meta(self, scheduler_output):
        orders = Orders()
        orders.names = [request.req_id for request in scheduler_output.scheduled_new_reqs]
        return orders

    def request_finished(self, request, block_ids):
        if self.sends != "never":
            self.ended.add(request.request_id)
        return self.sends != "never", None

    def update_connector_output(self, connector_output):
        if self.sends == "held back":
            self.early |= connector_output.finished_sending or set()
            connector_output.finished_sending = due = self.early & self.ended
            self.early -= due
            self.ended -= due

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def nothing(self, *_, **__):
        pass

    update_state_after_alloc = wait_for_layer_load = save_kv_layer = wait_for_save = nothing


class Orders(base.KVConnectorMetadata):
    names = ()
