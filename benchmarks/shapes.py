"""The sizes of the models that `sfi bench` knows by name."""

from typing import Any

# layers, hidden size, MLP size, query heads, KV heads
SHAPES = {
    "Qwen3-0.6B": (28, 1024, 3072, 16, 8),
    "Qwen3-4B": (36, 2560, 9728, 32, 8),
    "Qwen3-8B": (36, 4096, 12288, 32, 8),
}
HEAD, VOCABULARY = 128, 151936


def config_of(shape: str) -> dict[str, Any]:
    """A config.json for `--load-format dummy`."""
    layers, hidden, mlp, heads, kv_heads = SHAPES[shape]
    return {
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": HEAD,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": shape != "Qwen3-8B",
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
    }
