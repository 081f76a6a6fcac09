"""Writes a Llama checkpoint as a GGUF file for timing. It has no vocabulary, which llama-bench does not need."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file


def write_gguf(checkpoint: Path, weight_type: str, path: Path) -> None:
    """`weight_type` is f16 or bf16. Vectors are stored as floats, as llama.cpp's converter does."""
    config = json.loads((checkpoint / "config.json").read_text())
    if config["model_type"] != "llama":
        raise ValueError(f"{checkpoint} is not a Llama checkpoint")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    dtype = {"f16": torch.float16, "bf16": torch.bfloat16}[weight_type]
    for file in sorted(checkpoint.glob("*.safetensors")):
        for name, stored in load_file(file).items():
            # llama.cpp rotates neighbouring dimensions, and transformers a head's two halves.
            rotated = {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2])
            tensor = stored.unflatten(0, (rotated, 2, -1)).transpose(1, 2).flatten(0, 2) if rotated else stored
            new_name = names.get_name(name, try_suffixes=(".weight",))
            if tensor.ndim == 1:
                writer.add_tensor(new_name, tensor.float().numpy())
            else:
                raw = tensor.to(dtype).view(torch.uint8).numpy()
                writer.add_tensor(new_name, raw, raw_dtype=gguf.GGMLQuantizationType[weight_type.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
