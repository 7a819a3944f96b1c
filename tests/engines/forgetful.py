"""A connector that loses what it received, to show that a model's output depends on it."""

from pdxfer.integrations.vllm import PdxferConnector
from pdxfer.integrations.vllm.commands import Fill
from pdxfer.integrations.vllm.groups import read_groups


class Forgetful(PdxferConnector):
    """It zeroes the states and windows of each request that has "forget" in its id."""

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self._caches, self._block_ids = kv_caches, {}

    def start_load_kv(self, forward_context, **kwargs):
        super().start_load_kv(forward_context, **kwargs)
        for request_id, command in self._get_connector_metadata().commands:
            if isinstance(command, Fill) and "forget" in request_id:
                self._block_ids[request_id] = command.block_ids

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        for request_id in results.finished_recving & self._block_ids.keys():
            for group in read_groups(self._vllm_config, self._kv_cache_config):
                ids = [block for block in self._block_ids[request_id][group.number] if block > 0]
                for name in group.specs if group.kind != "full" else ():
                    self._caches[name][ids] = 0
        return results
