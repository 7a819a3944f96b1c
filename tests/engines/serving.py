"""What the checks of both engines need to run real servers on loopback."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time

import requests
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 900
_PORTS_GIVEN = set()


def free_port():
    """Never gives a port twice, since a server takes its ports long after they are picked."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := probe.getsockname()[1]) not in _PORTS_GIVEN:
                _PORTS_GIVEN.add(port)
                return port


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.1)


def prompt(tokens, seed=0, vocabulary=range(1000, 20000)):
    """Token ids in random order, whose continuation depends on all of them."""
    return random.Random(seed).choices(vocabulary, k=tokens)


class Process(contextlib.AbstractContextManager):
    """An HTTP server at `port`, whose `arguments` follow `python`. It starts without waiting."""

    metric_prefix = ""

    def __init__(self, log, port, arguments, environment):
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._command = [sys.executable, *map(str, arguments)]
        self._environment = os.environ | environment
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, process_group=0
            )

    def ready(self, path="/health"):
        def answers():
            assert self._process.poll() is None, self.log.read_text()[-6000:]
            with contextlib.suppress(requests.ConnectionError):
                return self.get(path).ok

        until(answers, self.log)
        return self

    def kill(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def __exit__(self, *_):
        self.kill()

    def get(self, path):
        return requests.get(self.url + path, timeout=PATIENCE)

    def metric(self, name, **labels):
        """The sum of its series. A counter with none has counted 0, but a gauge must have one."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == self.metric_prefix + name and labels.items() <= sample.labels.items()
        ]
        assert values or name.endswith("_total"), f"{self.log} has not reported {name} {labels}"
        return sum(values)
