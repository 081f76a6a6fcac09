"""Calls the parity_probe program, which drives an executor and its kernels."""

import dataclasses
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


@dataclasses.dataclass(frozen=True)
class Policy:
    """The defaults are the `fast` policy."""

    sparse: bool = True
    anchored: bool = True
    summary: bool = True
    trail: bool = True
    sink: int = 4
    selected: int = 1536
    recent: int = 512
    echo_pages: int = 16
    min_gap: int = 32
    max_gap: int = 64
    reach: int = 32
    prior_clip: float = 0.02
    nms: float = 0.5
    exclusivity: float = 0.0
    memory: float = 0.5
    allocation: str = "even"
    layer_cap: int = 4


FAST = Policy()
DENSE = Policy(sparse=False)
PAPER = Policy(
    anchored=False,
    summary=False,
    selected=2048,
    recent=256,
    echo_pages=0,
    min_gap=0,
    reach=0,
    exclusivity=0.35,
    memory=0.0,
)


@dataclasses.dataclass(frozen=True)
class Job:
    prompt: list[int]
    forced: list[int]
    policy: Policy = DENSE


class Step(NamedTuple):
    kind: str
    context_tokens: int
    tokens_read: int


class Run(NamedTuple):
    """One step, and one row of logits, for each forced token."""

    steps: list[Step]
    logits: np.ndarray
    coverage: list[float | None]


class ProbeError(RuntimeError):
    pass


@dataclasses.dataclass(frozen=True)
class Probe:
    program: Path
    device: str
    fp8: bool = False  # the type of the KV cache in `generate`
    ranks: int = 1

    @contextmanager
    def _call(self, command: str, arrays: dict[str, np.ndarray], **arguments: Any) -> Iterator[tuple[Any, Path]]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            request = {"command": command, "device": self.device, **arguments}
            (folder / "request.json").write_text(json.dumps(request, default=dataclasses.asdict))
            for file, array in arrays.items():
                array.tofile(folder / file)
            done = subprocess.run([self.program, folder], capture_output=True, text=True, timeout=1200, check=False)
            if done.returncode != 0:
                raise ProbeError(f"exit status {done.returncode}: {done.stderr}")
            yield json.loads(done.stdout), folder

    def rotary(self, model: Path) -> tuple[np.ndarray, float]:
        """The inverse frequencies and the amplitude."""
        with self._call("describe", {}, model=str(model)) as (reply, _):
            return np.array(reply["inverse_frequencies"], np.float32), reply["amplitude"]

    def generate(
        self, model: Path, jobs: Sequence[Job], boundary_tokens: Sequence[int] = (), batched_tokens: int = 200
    ) -> list[Run]:
        """Runs the jobs in one batch."""
        arguments = {"jobs": jobs, "boundary_tokens": list(boundary_tokens), "batched_tokens": batched_tokens}
        with self._call("generate", {}, model=str(model), fp8=self.fp8, ranks=self.ranks, **arguments) as (
            reply,
            folder,
        ):
            ends = np.cumsum([len(job.forced) for job in jobs])
            logits = np.split(np.fromfile(folder / "logits", np.float32).reshape(ends[-1], -1), ends[:-1])
            return [
                Run([Step(*step[:-1]) for step in steps], rows, [step[-1] for step in steps])
                for steps, rows in zip(reply, logits, strict=True)
            ]

    def _select(self, arrays: dict[str, np.ndarray], kv_heads: int, **arguments: Any) -> tuple[np.ndarray, np.ndarray]:
        with self._call("select", arrays, kv_heads=kv_heads, **arguments) as (_, folder):
            scores, positions = np.fromfile(folder / "scores", np.float32), np.fromfile(folder / "positions", np.int32)
            return scores.reshape(kv_heads, -1), positions.reshape(kv_heads, -1)

    def select_from_logits(
        self, policy: Policy, logits: np.ndarray, norms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores and packed positions, from logits [KV heads, group, length] and key norms [KV heads, length]."""
        kv_heads, group, length = logits.shape
        arrays = {"logits": logits.astype(np.float32), "key_norms": norms.astype(np.float32)}
        return self._select(arrays, kv_heads, policy=policy, length=length, group=group)

    def select_from_prompt(
        self, policy: Policy, queries: np.ndarray, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same from queries [16, KV heads, group, dim] and keys [length, KV heads, dim], exact in bf16."""
        _, kv_heads, group, head_dim = queries.shape
        arrays = {
            name: (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
            for name, values in {"queries": queries, "keys": keys}.items()
        }
        return self._select(arrays, kv_heads, policy=policy, length=len(keys), group=group, head_dim=head_dim)

    def echo_pages(self, cases: Sequence[tuple[list[int], int, int]], trail: bool) -> list[list[int]]:
        """The pages for each case of tokens, limit and count."""
        listed = [{"tokens": tokens, "limit": limit, "count": count, "trail": trail} for tokens, limit, count in cases]
        with self._call("echo", {}, cases=listed) as (reply, _):
            return list(reply)
