"""The rate that prefill is held against: every layer's cuBLAS products and cuDNN causal attention, over the whole
prompt at once, and nothing else. Usage: python -m benchmarks.prefill_reference Qwen3-4B 32768
"""

import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.dense_baseline import random
from benchmarks.shapes import HEAD, SHAPES


def prefill_tokens_per_s(model: str, tokens: int) -> float:
    layers, hidden, mlp, heads, kv_heads = SHAPES[model]
    # One layer's tensors serve for all: they are far larger than the GPU's cache.
    sizes = [(hidden, (heads + 2 * kv_heads) * HEAD), (heads * HEAD, hidden), (hidden, 2 * mlp), (mlp, hidden)]
    products = [(random(tokens, inputs), random(outputs, inputs)) for inputs, outputs in sizes]
    q, k, v = (random(1, count, tokens, HEAD).normal_() for count in (heads, kv_heads, kv_heads))

    def seconds_for(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            for activations, weights in products:
                F.linear(activations, weights)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        seconds_for(1)
        # Whole passes, since a GPU's clock falls under a lasting load.
        return tokens / statistics.median(seconds_for(layers) for _ in range(3))


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}: {prefill_tokens_per_s(sys.argv[1], int(sys.argv[2])):.0f} tokens/s")
