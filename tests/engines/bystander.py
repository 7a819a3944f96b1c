"""A stand-in for another maker's connector, beside pdxfer's in a MultiConnector."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base


class Hello(base.KVConnectorHandshakeMetadata):
    pass


class Bystander(base.KVConnectorBase_V1, base.SupportsHMA):
    """It moves nothing, but has a handshake and reply parameters of its own, as NIXL's does."""

    def get_handshake_metadata(self):
        return Hello()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished(self, request, block_ids):
        return False, {"do_remote_prefill": "from the bystander"}

    request_finished_all_groups = request_finished

    def update_state_after_alloc(self, request, blocks, num_external_tokens): ...
    def start_load_kv(self, forward_context, **kwargs): ...
    def wait_for_layer_load(self, layer_name): ...
    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs): ...
    def wait_for_save(self): ...
