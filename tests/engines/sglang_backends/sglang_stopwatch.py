"""An SGLang plugin that writes down when each forward pass of a server starts and ends."""

import os
import time
from pathlib import Path


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def run_batch(original, scheduler, batch, *args, **kwargs):
        start = time.monotonic()
        result = original(scheduler, batch, *args, **kwargs)
        if not batch.forward_mode.is_prebuilt():
            with Path(os.environ["STOPWATCH_FILE"]).open("a") as file:
                print(start, time.monotonic(), file=file)
        return result

    target = "sglang.srt.managers.scheduler.Scheduler.run_batch"
    HookRegistry.register(target, run_batch, HookType.AROUND)
