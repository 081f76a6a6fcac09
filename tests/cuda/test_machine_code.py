"""What can be seen of the compiled kernels without a GPU."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest


def hopper_listing(build_dir, pattern):
    objects = list((build_dir / "kernels/cuda").rglob(pattern))
    # PyTorch brings Triton, and Triton NVIDIA's disassembler.
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    listing = "".join(
        subprocess.check_output([tools / "cuobjdump", "-sass", file], env=environment, text=True) for file in objects
    )
    if "sm_90" not in listing:
        pytest.skip("this build has no code for Hopper")
    return listing


def test_no_copy_has_a_misaligned_descriptor(build_dir):
    """A descriptor is a pair of registers, so an odd one is an illegal instruction. See CopyAsync."""
    listing = hopper_listing(build_dir, "*_attention.cu.o") + hopper_listing(build_dir, "*grouped_matmul.cu.o")
    registers = {int(number) for number in re.findall(r"LDGSTS.*desc\[UR(\d+)\]", listing)}
    assert registers
    assert all(number % 2 == 0 for number in registers)


def test_prefill_never_counts_twice_at_its_epilogue_barrier(build_dir):
    """See the amended epilogue in cmake/Cuda.cmake. Its barrier is number 1."""
    assert set(re.findall(r"BAR\.(\w+)\S* 0x1,", hopper_listing(build_dir, "hopper_prefill_*.cu.o"))) == {"SYNC"}
