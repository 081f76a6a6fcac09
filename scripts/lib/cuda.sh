# shellcheck shell=bash
# Finds or installs a CUDA compiler.
# shellcheck source=scripts/lib/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

pinned_cuda=$cache_dir/cuda-13.0

has_gpu() { has nvidia-smi && [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }

# Prints the path of an installed nvcc that is new enough, if there is one.
installed_nvcc() {
  local nvcc
  for nvcc in "${CUDACXX:-}" "$(command -v nvcc)" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; do
    [[ -x $nvcc && $("$nvcc" --version) =~ release\ ([0-9]+) ]] || continue
    if ((BASH_REMATCH[1] >= 13)); then
      echo "$nvcc"
      return
    fi
    say "$nvcc is older than CUDA 13, and is not used"
  done
}

unpack_cuda_wheels() {
  say "installing the CUDA 13.0 compiler, cuBLAS and NCCL into $pinned_cuda"
  local staging=$pinned_cuda.partial library
  rm -rf "$pinned_cuda" "$staging"
  pip install --quiet --no-deps --no-compile --target "$staging" -r "$root/scripts/lib/cuda-requirements.txt"
  mv "$staging/nvidia/cu13" "$pinned_cuda"
  mv "$staging"/nvidia/nccl/lib/libnccl.so.* "$pinned_cuda/lib"
  rm -rf "$staging"
  # Wheels hold no links, and nvcc and CMake look for these.
  ln -s lib "$pinned_cuda/lib64"
  for library in "$pinned_cuda"/lib/*.so.*; do
    ln -sf "${library##*/}" "${library%.so.*}.so"
  done
}

# Sets `nvcc` as $SFI_CUDA asks, to nothing for a build without CUDA.
choose_nvcc() {
  nvcc=
  case ${SFI_CUDA:-auto} in
    off) return ;;
    pinned) ;;
    auto)
      nvcc=$(installed_nvcc)
      if [[ -n $nvcc ]] || ! has_gpu; then return; fi
      ;;
    *) die "SFI_CUDA is '$SFI_CUDA'; it can be auto, pinned or off" ;;
  esac
  make_venv
  nvcc=$pinned_cuda/bin/nvcc
  [[ -x $nvcc ]] || rm -f "$pinned_cuda.done"
  once "$pinned_cuda.done" "$(<"$root/scripts/lib/cuda-requirements.txt")" unpack_cuda_wheels
}
