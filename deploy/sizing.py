#!/usr/bin/env python3
"""Prints how many requests of each length fit a worker's KV pool. docs/deployment.md gives the formulas."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PAGE_TOKENS = 16
# Of the policy `fast`, and of `exact`'s smallest selection.
PACKED_PAGES = 97
LONGEST_DENSE_CONTEXT = 2308
# The CUDA context, activations, sampling and the host tier's staging at the default batch limits, at Qwen3-4B's shape.
FIXED_BYTES = 3.8e9
LENGTHS = {"2K": 2 << 10, "8K": 8 << 10, "32K": 32 << 10, "128K": 128 << 10}


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        return cls(config["num_hidden_layers"], heads, config.get("num_key_value_heads") or heads, head_dim)

    def page_bytes(self, kv_type: str) -> int:
        per_token = 2 * self.head_dim + 6 if kv_type == "fp8" else 4 * self.head_dim + 4
        return self.layers * self.kv_heads * PAGE_TOKENS * per_token

    def pool_pages(self, kv_type: str, granted_bytes: float, weight_bytes: float) -> int:
        selector_bytes = 64 * (8 * self.heads + 26 * self.kv_heads)
        return max(int((granted_bytes - weight_bytes - FIXED_BYTES) // (self.page_bytes(kv_type) + selector_bytes)), 0)


def request_pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS) + (PACKED_PAGES if tokens > LONGEST_DENSE_CONTEXT else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the checkpoint's config.json")
    parser.add_argument("--gpu-gb", type=float, required=True, help="the card's memory, in GB of 10^9 bytes")
    parser.add_argument("--weights-gb", type=float, required=True, help="the weights: in bf16, 2 bytes a parameter")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.9, help="default: %(default)s")
    options = parser.parse_args()
    try:
        shape = Shape.of(json.loads(options.config.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.config} cannot be read as a model's config.json: {error!r}")

    print(f"| KV cache | Pool, tokens | {' | '.join(LENGTHS)} |\n|{'---|' * (2 + len(LENGTHS))}")
    for kv_type in ("bfloat16", "fp8"):
        granted_bytes = 1e9 * options.gpu_gb * options.gpu_memory_utilization
        pages = shape.pool_pages(kv_type, granted_bytes, 1e9 * options.weights_gb)
        counts = " | ".join(str(pages // request_pages(tokens)) for tokens in LENGTHS.values())
        print(f"| `{kv_type}` | {pages * PAGE_TOKENS // 1000:,},000 | {counts} |")


if __name__ == "__main__":
    main()
