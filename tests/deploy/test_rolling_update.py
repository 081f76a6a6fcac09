"""Servers are replaced behind a balancer, under load. A paused worker holds its streams, so no timing matters."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import openai
import pytest

from tests.deploy.balancer import Balancer
from tests.deploy.chart import TINY_MODEL, merged, page_blocks
from tests.support.server import PATIENCE_S, serve, wait_until
from tests.support.streams import Stream, lasting, pause, paused, resume, wait_for_metric

ANSWER = " ".join(f"Crate {number} is full." for number in range(25))
CLIENTS_PER_PROTOCOL = 3
MOST_STREAMS = 10_000  # of one client
NO_PROXY = ("grpc.enable_http_proxy", 0)


def http_client():
    return httpx.Client(trust_env=False, timeout=PATIENCE_S, limits=httpx.Limits(keepalive_expiry=None))


class Load(contextlib.ExitStack):
    """Clients that each ask for one stream after another, and never retry. Every stream must spell out ANSWER."""

    def __init__(self, balancer, server):
        super().__init__()
        self._server = server  # for the message types
        self._ids = server.tokenize(ANSWER)
        self._channel = self.enter_context(grpc.insecure_channel(balancer.addresses["grpc"], [NO_PROXY]))
        self._http = self.enter_context(http_client())
        self._url = f"http://{balancer.addresses['http']}/v1/completions"
        self._stop = threading.Event()
        self._received = {
            (kind, n): "" for kind in (self._over_http, self._over_grpc) for n in range(CLIENTS_PER_PROTOCOL)
        }
        self.size = len(self._received)
        threads = self.enter_context(ThreadPoolExecutor(self.size))
        self.callback(self._stop.set)
        self._clients = [threads.submit(self._run, client) for client in self._received]

    def _over_http(self):
        body = {"prompt": "Go", "sfi_forced_token_ids": self._ids, "max_tokens": len(self._ids), "stream": True}
        with self._http.stream("POST", self._url, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))["choices"][0]["text"]

    def _over_grpc(self):
        fields = {"text": "Go", "forced_token_ids": self._ids, "stop": {"max_tokens": len(self._ids)}}
        return (response.text for response in self._server.call("Generate", channel=self._channel, **fields))

    def _run(self, client):
        deadline = time.monotonic() + 3 * PATIENCE_S
        for streams in range(MOST_STREAMS):
            if self._stop.is_set() or time.monotonic() > deadline:
                return streams
            for text in client[0]():
                self._received[client] += text
            assert self._received[client] == ANSWER
            self._received[client] = ""
        return MOST_STREAMS

    def wait_until(self, condition, what):
        """Raises a client's failure at once."""
        return wait_until(lambda: [client.result() for client in self._clients if client.done()] or condition(), what)

    def each_protocol_is_mid_stream(self):
        return len({kind for (kind, _), text in self._received.items() if 0 < len(text) < len(ANSWER)}) == 2

    def finish(self):
        """The streams that each client completed."""
        self._stop.set()
        return [client.result() for client in self._clients]


def held(server):
    return server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting")


def catch_every_client(server, load):
    """Leaves the worker paused with every client's stream, some of each protocol half sent."""
    (worker,) = server.worker_pids()

    def attempt():
        pause(worker)
        load.wait_until(lambda: held(server) == load.size, "every client's turn has come")
        if load.each_protocol_is_mid_stream():
            return True
        before = server.metric("vllm:generation_tokens_total")
        resume(worker)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > before, "the streams go on")
        return False

    load.wait_until(attempt, "streams of both protocols are half sent")


def retire(pod, balancer, load):
    """A deleted pod's end. The balancer hears of it late, but within the preStop hook."""
    server = pod.server
    try:
        catch_every_client(server, load)
        balancer.remove(server)
        pod.pre_stop()
        load.wait_until(lambda: balancer.in_flight(server) == held(server) > 0, "nothing is on its way to the pod")
        server.process.terminate()
        wait_until(lambda: not pod.passes("readinessProbe"), "the drain begins")
        assert pod.passes("livenessProbe")
    finally:
        resume(server.worker_pids()[0])
    assert pod.reap() == 0


def test_an_upgrade_of_two_servers_under_load_loses_no_stream(namespace, node, daemons):
    values = TINY_MODEL | {"replicaCount": 2, "shutdown": {"preStopSeconds": 1}}
    namespace.helm.apply(values)
    balancer = Balancer(daemons)
    old = [node.start_server(), node.start_server()]
    for pod in old:
        balancer.add(pod.server)

    with Load(balancer, old[0].server) as load:
        namespace.helm.apply(merged(values, {"config": {"policy": "dense"}}))
        new = []
        while old:
            namespace.new_pod()
            assert not any(pod.is_deleted() for pod in old), "a pod went before its successor was ready"
            new.append(node.start_server())
            balancer.add(new[-1].server)
            (leaving,) = load.wait_until(lambda: [pod for pod in old if pod.is_deleted()], "an old pod is deleted")
            retire(leaving, balancer, load)
            old.remove(leaving)
        for pod in new:
            load.wait_until(lambda pod=pod: pod.server.metric("sfi_decode_steps_total", policy="dense"), "it has work")
        assert all(load.finish())
    assert {pod["metadata"]["name"] for pod in namespace.pods()} == {pod.name for pod in new}


@pytest.fixture
def two_servers(bin_dir, tiny_dir):
    flags = ["--load-format", "dummy", "--device", "cpu", "--cpu-threads", 1, "--num-gpu-blocks-override", 64]
    flags += ["--served-model-name", "tiny", "--shutdown-timeout", PATIENCE_S]
    with serve(bin_dir, tiny_dir, *flags) as leaving, serve(bin_dir, tiny_dir, *flags) as staying:
        yield leaving, staying


@contextlib.contextmanager
def draining(server):
    with paused(*server.worker_pids()):
        stream = Stream(server, **lasting(1))
        wait_for_metric(server, "vllm:num_requests_waiting", 1)
        server.process.terminate()
        wait_until(lambda: server.get("/ready")[0] == 503, "the drain begins")
        yield
    assert stream.ending() == grpc.StatusCode.OK


def test_an_openai_client_leaves_a_draining_pod_that_it_is_still_connected_to(two_servers, daemons):
    leaving, staying = two_servers
    balancer = Balancer(daemons)
    balancer.add(leaving)
    url = f"http://{balancer.addresses['connections']}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", http_client=http_client()) as client:

        def complete():
            return client.post("/completions", body={"prompt": "Go", "max_tokens": 1}, cast_to=object)["choices"]

        assert complete()
        balancer.add(staying)
        balancer.remove(leaving)
        with draining(leaving):
            assert complete()
            assert leaving.metric("sfi_requests_refused_total", reason="unavailable") == 1


def test_a_grpc_client_with_the_manuals_settings_spreads_its_calls_and_leaves_a_draining_pod(two_servers):
    leaving, staying = two_servers
    (settings,) = page_blocks("json")
    target = f"ipv4:{leaving.grpc_address},{staying.grpc_address}"  # what the headless Service's name resolves to
    with grpc.insecure_channel(target, [NO_PROXY, ("grpc.service_config", settings)]) as channel:

        def both_have_served():
            assert staying.generate(**lasting(1), channel=channel).ids
            return all(server.metric("vllm:generation_tokens_total") for server in two_servers)

        wait_until(both_have_served, "each server has had a call")
        with draining(leaving):
            for _ in range(10):
                assert staying.generate(**lasting(1), channel=channel).ids
