"""Other people's programs that tests run, fetched into the project's cache when first needed."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sfi"


def from_conda_forge(program: str, package: str) -> Path:
    """For what Debian lacks. Without micromamba, the one on the PATH must do."""
    folder = CACHE / "conda" / package.replace("=", "-")
    if (folder / "bin" / program).exists():
        return folder / "bin" / program
    if not shutil.which("micromamba"):
        return Path(shutil.which(program) or pytest.skip(f"needs {program}, or micromamba to install it"))
    subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", package], check=True)
    return folder / "bin" / program


def from_debian(program: str, *packages: str) -> list[str | Path]:
    """The command that runs it. The packages are only unpacked, because installing one would start its service."""
    if not shutil.which("apt-get"):
        return [shutil.which(program) or pytest.skip(f"needs {program}")]
    folder = CACHE / "debian" / packages[0]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
            download = ["apt-get", "download", "-qq", *packages]
            if subprocess.run(download, cwd=staging, check=False).returncode != 0:
                subprocess.run(["apt-get", "update", "-qq"], check=False)  # the lists may be stale
                subprocess.run(download, cwd=staging, check=True)
            for archive in Path(staging).glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", archive, "root"], cwd=staging, check=True)
            Path(staging, "root").rename(folder)
    (path,) = folder.glob(f"usr/*bin/{program}")
    libraries = ":".join(str(each) for each in folder.glob("usr/lib/*-linux-gnu"))
    return ["env", f"LD_LIBRARY_PATH={libraries}", path]
