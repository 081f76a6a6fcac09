import json
import subprocess

import pytest


class Probe:
    """Calls text_probe: `probe.encode(text=...)` gives the result, or raises Probe.Error with the status."""

    class Error(Exception):
        pass

    def __init__(self, process):
        self._process = process

    def __getattr__(self, op):
        def call(**fields):
            self._process.stdin.write(json.dumps({"op": op, **fields}, default=str).encode() + b"\n")
            self._process.stdin.flush()
            answer = json.loads(self._process.stdout.readline())
            if "error" in answer:
                raise Probe.Error(answer["error"])
            return answer["result"]

        return call


@pytest.fixture(scope="module")
def probe(test_bin_dir):
    with subprocess.Popen([test_bin_dir / "text_probe"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Probe(process)
    assert process.returncode == 0
