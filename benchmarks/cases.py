"""The cases of the GPU comparison, their targets, and how to find them in its results."""

import re
from typing import NamedTuple

from benchmarks.harness import Json
from benchmarks.shapes import SHAPES

K = 1024
MOST_ROWS = 1 << 30  # stands for as many as fit, and sorts last


def length_name(tokens: int) -> str:
    return str(tokens) if tokens % K else f"{tokens // K}K"


class Case(NamedTuple):
    model: str
    rows: int
    context: int

    @property
    def size(self) -> str:
        """As `sfi bench --case` takes it."""
        return f"{'max' if self.rows == MOST_ROWS else self.rows}x{length_name(self.context)}"

    def __str__(self) -> str:
        return f"{self.model}:{self.size}"


def parse_case(text: str) -> Case:
    """Reads the like of Qwen3-4B:3x128K."""
    match = re.fullmatch(r"(.+):([1-9]\d*)x([1-9]\d*)(K?)", text)
    if not match or match[1] not in SHAPES:
        raise ValueError(text)
    return Case(match[1], int(match[2]), int(match[3]) * (K if match[4] else 1))


# The throughput of `fast`, over the dense baseline's.
FAST_TARGETS = {
    Case("Qwen3-4B", 1, 2 * K): 1.3,
    Case("Qwen3-4B", 32, 8 * K): 1.8,
    Case("Qwen3-4B", 12, 32 * K): 3.7,
    Case("Qwen3-4B", 3, 128 * K): 5.0,
    Case("Qwen3-0.6B", 4, 128 * K): 11.0,
    Case("Qwen3-0.6B", 8, 128 * K): 14.4,
}
DENSE_TARGET = 0.95
PREFILL_TARGET = 0.85
ALL_SLOW_TARGET = 1.15  # dense steps, at most
ALL_SLOW_CONTEXT = 128 * K
FP8_TARGET = 1.25
EXACT_TARGETS = {Case("Qwen3-4B", 3, 128 * K): 2.2}  # over the dense baseline

CHART_MODEL = "Qwen3-4B"
DECODE_CASES = [Case(CHART_MODEL, 32, 2 * K), *FAST_TARGETS]  # the first is the chart's short end
PREFILL_CASE = Case("Qwen3-4B", 2, 32 * K)  # unless another case prefills that context anyway
FP8_CASE = Case("Qwen3-4B", MOST_ROWS, 32 * K)

# The workers' settings, and the flags for them.
VARIANTS = {"default": [], "one-stream": ["--no-overlap-selection"], "fp8": ["--kv-cache-dtype", "fp8"]}


def report_of(results: Json, model: str, variant: str = "default") -> Json:
    report: Json = results["sfi"].get(variant, {}).get(model, {"results": []})
    return report


def measured(results: Json, policy: str, variant: str = "default") -> dict[Case, Json]:
    """The cases that ran, in order."""
    return {
        Case(model, entry["rows"], entry["context"]): entry
        for model, report in results["sfi"].get(variant, {}).items()
        for entry in report["results"]
        if entry["policy"] == policy and "skipped" not in entry
    }


def baseline_tokens_per_s(results: Json, case: Case) -> float | None:
    step_ms = results["baseline_step_ms"].get(str(case))
    return case.rows * 1e3 / step_ms if step_ms else None
