"""Calls that stay open while a test does something to the server, and checks on how calls end."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import pytest

from tests.support.server import PATIENCE_S, Reply, Server, wait_until

PROMPT = {"ids": [1, 2, 3]}
ENDLESS = {"token_ids": PROMPT, "stop": {"ignore_eos": True}, "sfi_policy": "dense"}


def lasting(tokens: int) -> dict[str, Any]:
    """The fields of a request for exactly this many tokens."""
    return {**ENDLESS, "stop": {"ignore_eos": True, "max_tokens": tokens}}


class Stream:
    """A Generate call that a thread reads to its end."""

    def __init__(self, server: Server, **fields: Any) -> None:
        self.call = server.call("Generate", **fields)
        self.reply = Reply([])
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            for response in self.call:
                self.reply.responses.append(response)

    def started(self) -> "Stream":
        """Waits for the first token."""
        wait_until(lambda: self.reply.responses or self.call.done(), "a token comes")
        assert self.reply.responses, self.call.details()
        return self

    def ending(self) -> grpc.StatusCode:
        self._reader.join(PATIENCE_S)
        return self.call.code()


@contextlib.contextmanager
def refused(code: str, words: str = "") -> Iterator[None]:
    """The call inside must fail with this status code, and these words in its message."""
    with pytest.raises(grpc.RpcError) as failure:
        yield
    assert failure.value.code().name == code, failure.value.details()
    assert words in failure.value.details()


def pause(pid: int) -> None:
    """Holds a worker still, so that what happens next does not depend on how fast it is."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1].startswith("T"), "the worker stops")


def resume(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # the test may have killed it
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def paused(*pids: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for pid in pids:
            stack.callback(resume, pid)
            pause(pid)
        yield


def wait_for_metric(server: Server, name: str, value: float, **labels: str) -> None:
    wait_until(lambda: server.metric(name, **labels) == value, f"{name} is {value}")


def wait_until_idle(server: Server) -> None:
    for name in ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"):
        wait_for_metric(server, name, 0)


def grpc_serving(server: Server, service: str = "") -> bool:
    """What grpc.health.v1 says. Its request is one string field, and SERVING is 1 in its reply's first field."""
    check = server.channel.unary_unary("/grpc.health.v1.Health/Check")
    return bool(check(bytes([1 << 3 | 2, len(service)]) + service.encode(), timeout=PATIENCE_S) == bytes([1 << 3, 1]))
