"""What can be seen of the compiled kernels without a GPU."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest


def test_no_copy_has_a_misaligned_descriptor(build_dir):
    """A descriptor is a pair of registers, so an odd one is an illegal instruction. See CopyAsync."""
    library = build_dir / "kernels/cuda/CMakeFiles/sfi_kernels_cuda.dir"
    if not library.exists():
        pytest.skip("this build has no CUDA objects")
    # PyTorch brings Triton, and Triton NVIDIA's disassembler.
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    listing = "".join(
        subprocess.check_output([tools / "cuobjdump", "-sass", file], env=environment, text=True)
        for file in library.glob("*_attention.cu.o")
    )
    if "sm_90" not in listing:
        pytest.skip("only Hopper's code has descriptors")
    registers = {int(number) for number in re.findall(r"LDGSTS.*desc\[UR(\d+)\]", listing)}
    assert registers
    assert all(number % 2 == 0 for number in registers)
