"""Mixed requests from 200 clients, with faults along the way. Run it with -s for its figures.

Beyond pytest it needs only grpcio and protobuf, so that it runs on a bare GPU machine.
"""

import array
import collections
import concurrent.futures
import contextlib
import json
import os
import random
import re
import signal
import struct
import time
from pathlib import Path

import grpc
import pytest

from tests.e2e.conftest import POLICIES
from tests.support.server import Reply, serve, wait_until
from tests.support.streams import ENDLESS, Stream, paused, wait_until_idle
from tests.support.tiny_model import TINY_CONFIG

CLIENTS = 200
LONGEST_OUTPUT = 64
POOL_TOKENS = 1024
FILLERS = 4  # requests in each round that grow to the whole pool; more than the workers, so that two must meet
NEAR_TIE = {"cpu": 0.05, "cuda": 0.4}  # in logprob; the GPU's activations are bf16
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
MIX = {"grpc": 30, "unary": 15, "sse": 15, "sampled": 12, "cancel": 8, "hang_up": 8, "stall": 2, "bad": 10}


def write_model(folder):
    """Random weights with peaked attention and logits, so that a wrong KV page changes the greedy tokens."""
    config = TINY_CONFIG | {"num_hidden_layers": 2}
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    matrices = {"model.embed_tokens": (vocabulary, 1), "lm_head": (vocabulary, 0.4)}  # rows and spread
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(2)):
        matrices |= {f"{layer}.self_attn.{name}_proj": (width, 0.18) for name in "qkvo"}
        matrices |= {f"{layer}.mlp.{name}_proj": (width, 0.12) for name in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    dice = random.Random(0)
    tensors = {name: ([width], [1] * width) for name in norms}
    for name, (rows, spread) in matrices.items():
        tensors[name] = [rows, width], [dice.gauss(0, spread) for _ in range(rows * width)]
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        span = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": span}
        data += array.array("f", values).tobytes()
    text = json.dumps(header).encode().ljust(4096)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))


class WorkerLost(Exception):
    """The request ended with the status that a worker's death gives."""


class Soak:
    """Each kind in MIX is a method, which makes one request and checks how it ends."""

    def __init__(self, server, device):
        self.server = server
        self.near_tie = NEAR_TIE[device]
        self.request_ids = []
        self.compared = []  # for each greedy reply: its length, and how many tokens equalled the solo run's
        dice = random.Random(1)
        stems = [dice.choices(range(256), k=length) for length in (8, 40, 90, 150)]
        self.prompts = [stem + dice.choices(range(256), k=dice.randint(1, 40)) + [7] for stem in stems * 8]
        fields = {"sampling": {"temperature": 0}, "output": {"top_logprobs": 2}, "sfi_policy": "dense"}
        lengths = [POOL_TOKENS - len(ids) if i < FILLERS else LONGEST_OUTPUT for i, ids in enumerate(self.prompts)]
        self.solo = [
            server.generate(token_ids={"ids": ids}, stop={"max_tokens": lengths[i]}, cache_salt=str(i), **fields)
            for i, ids in enumerate(self.prompts)
        ]
        assert len({tuple(reply.ids) for reply in self.solo}) == len(self.prompts), "the model ignores its context"

    def run(self, seed):
        dice = random.Random(seed)
        (kind,) = dice.choices(list(MIX), list(MIX.values()))
        try:
            getattr(self, kind)(dice)
        except WorkerLost:
            return "worker lost"
        return kind

    def greedy(self, dice):
        policy = dice.choice(["dense", "exact", "priced", "drafting"])  # at these lengths `exact` only copies
        return dice.randrange(len(self.prompts)), dice.randint(8, LONGEST_OUTPUT), policy

    def compare(self, prompt, length, ids):
        assert len(ids) == length
        solo = self.solo[prompt].tokens
        equal = next((i for i in range(length) if ids[i] != solo[i].id), length)
        if equal < length:
            best, second = solo[equal].top_logprobs
            assert best.logprob - second.logprob < self.near_tie, f"prompt {prompt} differs at token {equal}"
        self.compared.append((length, equal))

    def read_grpc(self, call, choices=1):
        try:
            reply = Reply(list(call))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE and "the worker died" in error.details():
                raise WorkerLost from error
            raise
        finally:
            self.request_ids.append(dict(call.initial_metadata()).get("x-request-id"))
        for index in range(choices):
            *earlier, last = (response for response in reply.responses if response.index == index)
            assert last.HasField("finish") and not any(response.HasField("finish") for response in earlier)
        return reply

    @contextlib.contextmanager
    def post(self, body):
        with contextlib.closing(self.server.connect_http()) as connection:
            connection.request("POST", "/v1/completions", body if isinstance(body, bytes) else json.dumps(body))
            yield connection

    def grpc(self, dice, pause_s=0, **fields):
        prompt, length, policy = self.greedy(dice)
        fields |= {"token_ids": {"ids": self.prompts[prompt]}, "stop": {"max_tokens": length}, "sfi_policy": policy}
        call = self.server.call("Generate", **fields, sampling={"temperature": 0}, priority=dice.randint(-1, 1))
        time.sleep(pause_s)
        self.compare(prompt, length, self.read_grpc(call).ids)

    def start_filler(self, prompt):
        """It pushes out whatever runs beside it. To give up its own packed pages in the end is no preemption."""
        fields = {"token_ids": {"ids": self.prompts[prompt]}, "sampling": {"temperature": 0}, "priority": -2}
        return self.server.call("Generate", **fields, sfi_policy="drafting")

    def check_filler(self, prompt, call):
        self.compare(prompt, len(self.solo[prompt].ids), self.read_grpc(call).ids)

    def stall(self, dice):
        with self.server.connect(*SMALL_WINDOW) as channel:
            self.grpc(dice, pause_s=1, channel=channel, output={"top_logprobs": 20})

    def unary(self, dice, stream=False):
        prompt, length, policy = self.greedy(dice)
        body = {"prompt": self.prompts[prompt], "max_tokens": length, "sfi_policy": policy, "stream": stream}
        with self.post(body | {"temperature": 0, "logprobs": 0}) as connection:
            response = connection.getresponse()
            events = [response.read().decode()]
        self.request_ids.append(response.getheader("X-Request-Id"))
        if stream and response.status == 200:
            *events, done, rest = (event.removeprefix("data: ") for event in events[0].split("\n\n"))
            assert (done, rest) == ("[DONE]", "")
        chunks = [json.loads(event) for event in events if not event.startswith(":")]  # a long wait brings keep-alives
        if error := chunks[-1].get("error"):
            assert "the worker died" in error["message"] and response.status == (503 if len(events) == 1 else 200)
            raise WorkerLost
        choices = [chunk["choices"][0] for chunk in chunks]
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["length"]
        names = [name for choice in choices for name in choice["logprobs"]["tokens"]]
        self.compare(prompt, length, [int(name.removeprefix("token_id:")) for name in names])

    def sse(self, dice):
        self.unary(dice, stream=True)

    def sampled(self, dice):
        fields = {"token_ids": {"ids": dice.choice(self.prompts)}, "stop": {"max_tokens": 32}, "n": 2}
        call = self.server.call("Generate", **fields, sfi_policy=dice.choice(["small", "eager", "fast"]))
        assert len(self.read_grpc(call, choices=2).ids) == 2 * 32

    def cancel(self, dice):
        call = self.server.call("Generate", **ENDLESS)
        if dice.random() < 0.5:
            with contextlib.suppress(grpc.RpcError):  # the worker may die first
                next(call)
        call.cancel()

    def hang_up(self, dice):
        with self.post({"prompt": dice.choice(self.prompts), "max_tokens": None, "stream": True}) as connection:
            if dice.random() < 0.5:
                connection.getresponse().close()

    def bad(self, dice):
        if dice.random() < 0.5:
            bodies = [b"{", b"[" * 1000, {"prompt": [999]}, {"prompt": [1] * 5000}, {"prompt": [1], "top_p": -1}]
            with self.post(dice.choice(bodies)) as connection:
                assert connection.getresponse().status == 400
            return
        faults = [{"token_ids": {"ids": [-1]}}, {"sampling": {"temperature": float("nan")}}, {"sfi_policy": "none"}]
        assert self.server.call("Generate", **ENDLESS | dice.choice(faults)).code() == grpc.StatusCode.INVALID_ARGUMENT


def metric_of(server, index, name):
    return server.metric(f"vllm:{name}", engine=str(index))


def start_witnesses(server, index):
    """Streams that have begun on this worker and have some 200,000 tokens to go there, behind all other requests."""
    before = metric_of(server, index, "generation_tokens_total")
    ended = server.metric("vllm:request_success_total")
    witnesses = [Stream(server, **ENDLESS, n=128, priority=2) for _ in range(3)]
    wait_until(lambda: metric_of(server, index, "generation_tokens_total") > before, "a witness has begun")
    wait_until(lambda: held(server) + server.metric("vllm:request_success_total") >= ended + 3 * 128, "all have come")
    return witnesses


def held(server):
    return server.metric("vllm:num_requests_waiting") + server.metric("vllm:num_requests_running")


def kill_in_mid_stream(server, index, witnesses):
    """Lets a paused worker run for a moment at a time, until it has begun some of the round's requests."""
    pid = server.worker_pids()[index]
    enough = metric_of(server, index, "prompt_tokens_total") + 2000  # the witnesses' prompts add up to less

    def is_streaming():
        os.kill(pid, signal.SIGCONT)
        until = time.monotonic() + 0.002
        while time.monotonic() < until:  # to sleep would hand the interpreter to 200 threads
            pass
        os.kill(pid, signal.SIGSTOP)
        return metric_of(server, index, "prompt_tokens_total") > enough

    wait_until(is_streaming, "the worker is in mid-stream")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: any(witness.call.done() for witness in witnesses), "a witness ends")
    for witness in witnesses:
        witness.call.cancel()
    assert grpc.StatusCode.UNAVAILABLE in [witness.ending() for witness in witnesses]


def resident_mib(pid):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


@pytest.mark.parametrize(
    ("rounds", "each"), [pytest.param(4, 300, id="short"), pytest.param(10, 1000, id="long", marks=pytest.mark.full)]
)
def test_soak(bin_dir, tmp_path, device, sanitized, rounds, each):
    """A worker is killed in each round of the first half. The next round warms up, and the rest must add nothing."""
    write_model(tmp_path)
    workers = 2 if device == "cpu" else 1
    settings = {"workers": workers, "cpu_threads": 1, "max_num_seqs": 32, "num_gpu_blocks_override": POOL_TOKENS // 16}
    settings["kv_offloading_size"] = 0.0005  # as many pages again, so the host tier is mostly full
    (tmp_path / "sfi.yaml").write_text(json.dumps(settings | {"log_level": "debug", "policies": POLICIES}))
    kills, outcomes, memory = rounds // 2, collections.Counter(), []
    with (
        serve(bin_dir, tmp_path, "--config", tmp_path / "sfi.yaml", "--device", device) as server,
        concurrent.futures.ThreadPoolExecutor(CLIENTS) as clients,
    ):
        soak = Soak(server, device)
        most_descriptors = [descriptors(pid) + 2 for pid in (server.process.pid, *server.worker_pids())]
        began = time.monotonic()
        for number in range(rounds):
            witnesses = start_witnesses(server, number % workers) if number < kills else []
            with paused(*server.worker_pids()):  # so that the pool overflows, however fast the device
                pile = held(server) + CLIENTS / 2
                requests = [clients.submit(soak.run, seed) for seed in range(number * each, (number + 1) * each)]
                wait_until(lambda pile=pile: held(server) > pile, "requests pile up")
                if witnesses:
                    kill_in_mid_stream(server, number % workers, witnesses)
                before = server.metric("vllm:num_preemptions_total")
                fillers = [soak.start_filler(prompt) for prompt in range(FILLERS)]
            for prompt, call in enumerate(fillers):
                soak.check_filler(prompt, call)
            assert server.metric("vllm:num_preemptions_total") > before
            ended = collections.Counter(request.result() for request in requests)
            assert number < kills or not ended["worker lost"]
            outcomes += ended
            restarts = min(number + 1, kills)
            wait_until(lambda count=restarts: server.log.count("is up again") == count, "the worker is back")
            wait_until_idle(server)
            pids = [server.process.pid, *server.worker_pids()]
            memory.append([round(resident_mib(pid), 1) for pid in pids])
        seconds = time.monotonic() - began

        for pid, most in zip(pids, most_descriptors, strict=True):
            wait_until(lambda pid=pid, most=most: descriptors(pid) <= most, "the descriptors are closed")
        endings = collections.Counter(re.findall(r"request (\w+): ended with", server.log))
        preemptions = server.metric("vllm:num_preemptions_total")
        assert server.metric("sfi_worker_restarts_total") == kills
        assert server.metric("sfi_draft_tokens_total") > 0
        assert server.metric("sfi_host_cache_hits_total") > 0

    tokens, equal = map(sum, zip(*soak.compared, strict=True))
    parted = sum(length != same for length, same in soak.compared)
    print(f"\nsoak on {device}: {rounds * each} requests in {seconds:.0f} s, {dict(outcomes)}")
    print(f"soak: {preemptions:.0f} preemptions; {len(soak.compared)} greedy replies, {parted} parted at a near-tie")
    print(f"soak: MiB of the server and each worker, after each round: {memory}")
    assert set(endings.values()) == {1}
    assert set(soak.request_ids) <= set(endings)
    assert set(outcomes) - {"worker lost"} == set(MIX)
    assert preemptions > 0
    assert equal > tokens / 10, "near-ties left little to compare"
    for warm, last in zip(memory[kills], memory[-1], strict=True):
        assert sanitized or last < warm + 16  # ASan holds freed memory back, and checks for leaks itself
