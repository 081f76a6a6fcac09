"""Turns a checkpoint into one in the format of Qwen3's FP8 releases, and into its dequantised twin."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BLOCK = 128


def quantise(weight: torch.Tensor, scale_dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The e4m3 numbers of a matrix or a stack of them, a scale for each block, and the two multiplied out in bf16."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    largest = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK)).abs().amax((-3, -1))
    # A random matrix's blocks would all have much the same scale, and then a wrong one would hardly show.
    headroom = 1.1 + 3 * torch.rand(largest.shape, generator=torch.Generator().manual_seed(rows))
    scales = (largest * headroom / torch.finfo(torch.float8_e4m3fn).max).to(scale_dtype)
    spread = scales.float().repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :rows, :columns]
    codes = (weight.float() / spread).to(torch.float8_e4m3fn)
    return codes, scales, (codes.float() * spread).bfloat16()


def save(source: Path, folder: Path, scale_dtype: torch.dtype, exempt: list[str]) -> tuple[Path, Path]:
    """Gives the FP8 checkpoint and its twin. Projections are converted unless their module is in `exempt`."""
    twin = load_file(source / "model.safetensors")
    fp8 = dict(twin)
    for name, weight in twin.items():
        module = name.removesuffix(".weight")
        if module.endswith("_proj") and module not in exempt:
            fp8[name], fp8[name + "_scale_inv"], twin[name] = quantise(weight, scale_dtype)

    config = json.loads((source / "config.json").read_text())
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": exempt,
    }
    for name, tensors, additions in [("fp8", fp8, {"quantization_config": quantization}), ("twin", twin, {})]:
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config | additions))
        save_file(tensors, folder / name / "model.safetensors", metadata={"format": "pt"})
    return folder / "fp8", folder / "twin"
