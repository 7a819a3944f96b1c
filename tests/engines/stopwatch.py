"""A vLLM scheduler that notes when a prompt's forward pass ends and when its first step begins."""

import os
import time
from pathlib import Path

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.core.sched.scheduler import Scheduler


def _note(event):
    now = time.monotonic()
    with Path(os.environ["STOPWATCH"]).open("a") as file:
        print(event, now, file=file)


class Stopwatch(Scheduler):
    """For one rank, whose worker is in the scheduler's process."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._is_computing = False
        worker = get_kv_transfer_group()
        wait_for_save = worker.wait_for_save

        def after_forward():
            if self._is_computing:
                _note("forward_ended")
            wait_for_save()

        worker.wait_for_save = after_forward

    def schedule(self, *args, **kwargs):
        step = super().schedule(*args, **kwargs)
        self._is_computing = step.total_num_scheduled_tokens > 0
        if step.scheduled_new_reqs:
            _note("first_step")
        return step
