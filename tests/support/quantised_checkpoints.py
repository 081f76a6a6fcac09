"""Turns a checkpoint into one in a published quantised format, and into its dequantised twin."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Tensors = dict[str, torch.Tensor]
BLOCK = 128


def headroom(shape: torch.Size, most: float) -> torch.Tensor:
    """A random matrix's blocks would all have much the same scale, and then a wrong one would hardly show."""
    return 1.1 + most * torch.rand(shape, generator=torch.Generator().manual_seed(shape.numel()))


def compressed_tensors_config(layout: str, weights: dict[str, Any], exempt: list[str]) -> dict[str, Any]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": exempt}


@dataclasses.dataclass(frozen=True)
class Fp8:
    method: Literal["fp8", "compressed-tensors"] = "fp8"
    strategy: Literal["block", "channel", "tensor"] = "block"
    scale_dtype: torch.dtype = torch.float32
    scale_suffix: str = "_scale_inv"
    activation_scale: str | None = None  # the name of a static one

    def config(self, exempt: list[str]) -> dict[str, Any]:
        block = [BLOCK, BLOCK] if self.strategy == "block" else None
        if self.method == "compressed-tensors":
            weights = {"type": "float", "num_bits": 8, "strategy": self.strategy, "block_structure": block}
            return compressed_tensors_config("float-quantized", weights, exempt)
        return {
            "quant_method": "fp8",
            "activation_scheme": "static" if self.activation_scale else "dynamic",
            "weight_block_size": block,
            "modules_to_not_convert": exempt,
        }

    def quantise(self, name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        """The tensors that stand for a matrix or a stack of them, and those multiplied out in bf16."""
        rows, columns = weight.shape[-2:]
        down, across = {"block": (BLOCK, BLOCK), "channel": (1, columns), "tensor": (rows, columns)}[self.strategy]
        padded = torch.nn.functional.pad(weight.float(), (0, -columns % across, 0, -rows % down))
        largest = padded.unflatten(-1, (-1, across)).unflatten(-3, (-1, down)).abs().amax((-3, -1))
        scales = (largest * headroom(largest.shape, 3) / torch.finfo(torch.float8_e4m3fn).max).to(self.scale_dtype)
        spread = scales.float().repeat_interleave(down, -2).repeat_interleave(across, -1)[..., :rows, :columns]
        codes = (weight.float() / spread).to(torch.float8_e4m3fn)
        if self.strategy == "tensor" and weight.dim() == 2:
            scales = scales.reshape(() if self.method == "fp8" else (1,))
        tensors = {name: codes, name + self.scale_suffix: scales}
        if self.activation_scale:
            tensors[name.removesuffix("weight") + self.activation_scale] = torch.tensor(0.25)
        return tensors, (codes.float() * spread).bfloat16()


def pack(numbers: torch.Tensor, order: Sequence[int] = range(8)) -> torch.Tensor:
    """Each eight along the last dimension as a word, whose lowest four bits hold number order[0]."""
    eights = numbers.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


@dataclasses.dataclass(frozen=True)
class Int4:
    layout: Literal["awq", "gptq", "gptq_v2", "pack-quantized"]
    group: int = 128  # -1 for whole rows
    symmetric: bool = False
    act_order: bool = False

    def config(self, exempt: list[str]) -> dict[str, Any]:
        sizes = {"bits": 4, "group_size": self.group}
        if self.layout == "awq":
            return sizes | {"quant_method": "awq", "version": "GEMM", "modules_to_not_convert": exempt}
        if self.layout != "pack-quantized":
            settings = {"sym": self.symmetric, "desc_act": self.act_order, "checkpoint_format": self.layout}
            return sizes | settings | {"quant_method": "gptq", "dynamic": {f"-:{name}$": {} for name in exempt}}
        weights = {
            "type": "int",
            "num_bits": 4,
            "strategy": "group" if self.group > 0 else "channel",
            "group_size": self.group if self.group > 0 else None,
            "symmetric": self.symmetric,
            "actorder": "group" if self.act_order else None,
        }
        return compressed_tensors_config(self.layout, weights, exempt)

    def quantise(self, name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        rows, columns = weight.shape
        generator = torch.Generator().manual_seed(columns)  # matrices with one input have one order
        places = torch.randperm(columns, generator=generator) if self.act_order else torch.arange(columns)
        group_of = places // (self.group if self.group > 0 else columns)
        count = int(group_of.max()) + 1
        largest = torch.stack([weight[:, group_of == group].float().abs().amax(-1) for group in range(count)], -1)
        scale_dtype = torch.bfloat16 if self.layout == "pack-quantized" else torch.float16
        scales = (largest * headroom(largest.shape, 1) / 9).to(scale_dtype)
        zeros = torch.full((rows, count), 8)
        if not self.symmetric:
            zeros = torch.randint(5, 12, (rows, count), generator=generator)
            zeros[0, 0], zeros[3, -1] = 0, 15
        codes = ((weight.float() / scales.float()[:, group_of]).round() + zeros[:, group_of]).clamp(0, 15)
        twin = (codes - zeros[:, group_of]) * scales.float()[:, group_of]

        if self.layout == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": pack(codes.T, order), "qzeros": pack(zeros.T, order), "scales": scales.T}
        elif self.layout == "pack-quantized":
            parts = {"weight_packed": pack(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
            parts |= {} if self.symmetric else {"weight_zero_point": pack(zeros.T).T}
            parts |= {"weight_g_idx": group_of.int()} if self.act_order else {}
        else:
            stored = (zeros - 1) % 16 if self.layout == "gptq" else zeros
            parts = {"qweight": pack(codes).T, "qzeros": pack(stored.T), "scales": scales.T, "g_idx": group_of.int()}
        module = name.removesuffix("weight")
        return {module + part: tensor.contiguous() for part, tensor in parts.items()}, twin.bfloat16()


def save_mxfp4(source: Path, folder: Path) -> tuple[Path, Path]:
    """gpt-oss with random packed experts, and its twin, whose experts transformers has unpacked."""
    twin = load_file(source / "model.safetensors")
    quantised = dict(twin)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in twin if name.endswith("_proj")]:
        experts, columns, rows = quantised.pop(name).shape
        shape = (experts, rows, columns // 32)
        exponent = 127 + int((twin[name].float().std() / 3).log2().round())  # of about the same size
        blocks = torch.randint(256, (*shape, 16), generator=generator).to(torch.uint8)
        scales = torch.randint(exponent - 1, exponent + 2, shape, generator=generator).to(torch.uint8)
        quantised |= {name + "_blocks": blocks, name + "_scales": scales}
        twin[name] = convert_moe_packed_tensors(blocks, scales)
    exempt = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return save_pair(source, folder, quantised, twin, {"quant_method": "mxfp4", "modules_to_not_convert": exempt})


def save(source: Path, folder: Path, scheme: Fp8 | Int4, exempt: list[str]) -> tuple[Path, Path]:
    """Gives the quantised checkpoint and its twin. Projections are converted unless their module is in `exempt`."""
    twin = load_file(source / "model.safetensors")
    quantised = dict(twin)
    for name, weight in twin.items():
        module = name.removesuffix(".weight")
        is_projection = module.endswith(("_proj", "_qkv", "_z", "_qkvz", "_ba"))
        if is_projection and module not in exempt and not module.startswith("vision_tower"):
            del quantised[name]
            parts, twin[name] = scheme.quantise(name, weight)
            quantised |= parts
    return save_pair(source, folder, quantised, twin, scheme.config(exempt))


def save_pair(
    source: Path, folder: Path, quantised: Tensors, twin: Tensors, settings: dict[str, Any]
) -> tuple[Path, Path]:
    config = json.loads((source / "config.json").read_text())
    for name, tensors, additions in [
        ("quantised", quantised, {"quantization_config": settings}),
        ("twin", twin, {}),
    ]:
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config | additions))
        save_file(tensors, folder / name / "model.safetensors", metadata={"format": "pt"})
    return folder / "quantised", folder / "twin"
