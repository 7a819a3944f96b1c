"""An SGLang plugin without which no server on a CPU, alone or not, gives a window model's output.

SGLang 1.0.1's torch_native attention writes a window layer at its slots in the window's pool, but
reads it at the slots of the full pool. This makes it read where it wrote.
"""


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def attend(original, backend, query, output, k_cache, v_cache, slots, *args, **kwargs):
        if kwargs["sliding_window_size"] is not None:
            slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots.long())
        return original(backend, query, output, k_cache, v_cache, slots, *args, **kwargs)

    backend = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
    for step in ("extend", "decode"):
        HookRegistry.register(f"{backend}._run_sdpa_forward_{step}", attend, HookType.AROUND)
