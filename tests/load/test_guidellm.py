"""guidellm, as it comes from PyPI, against the HTTP API."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support.programs import CACHE
from tests.support.server import PATIENCE_S, serve

pytestmark = pytest.mark.full

# Each of guidellm's processes loads this. It notes every name that is looked up and every address that is dialled, and
# refuses those that are not our server's.
NETWORK_WATCH = """
import os, sys

def watch(event, arguments):
    if event == "socket.getaddrinfo":
        address = arguments[:2]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        address = arguments[1]
    else:
        return
    seen = f"{os.fsdecode(address[0] or '')}:{address[1]}"
    with open(os.environ["WATCH_LOG"], "a") as log:
        print(seen, file=log)
    if seen != os.environ["WATCH_ALLOWS"]:
        raise PermissionError(f"{seen} is not the server under test")

sys.addaudithook(watch)
sys.modules["uvloop"] = None  # its sockets raise no audit events
"""


@pytest.fixture(scope="module")
def guidellm(pytestconfig):
    """The program, in a venv of its own because its pins clash with ours. Behind those it sees ours, for PyTorch."""
    venv = CACHE / "guidellm"
    if not (venv / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "tests.pth").write_text(sysconfig.get_path("purelib") + "\n")
    requirements = pytestconfig.rootpath / "tests/requirements-guidellm.txt"
    subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-compile", "-r", requirements], check=True)
    return venv / "bin/guidellm"


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_a_benchmark_runs_without_errors_and_contacts_only_our_server(guidellm, bin_dir, smollm2_dir, tmp_path, route):
    (tmp_path / "sitecustomize.py").write_text(NETWORK_WATCH)
    flags = ["--device", "cpu", "--max-model-len", 512, "--served-model-name", "smol", "--api-key", "k3y"]
    with serve(bin_dir, smollm2_dir, *flags) as server:
        backend = f"kind=openai_http,target=http://{server.http_address},api_key=k3y,request_format=/v1/{route}"
        command = [guidellm, "run", "--backend", backend, "--tokenizer", f"kind=huggingface_auto,model={smollm2_dir}"]
        command += ["--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=6"]
        command += ["--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=16"]
        command += ["--output", "kind=json,path=report.json", "--disable-console-interactive"]
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(tmp_path)}
        env |= {"WATCH_LOG": str(tmp_path / "addresses"), "WATCH_ALLOWS": server.http_address}
        subprocess.run(command, env=env, cwd=tmp_path, check=True, timeout=2 * PATIENCE_S)
        generated = server.metric("vllm:generation_tokens_total")
        assert "unknown request field" not in server.log

    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert metrics["request_totals"] == {"successful": 6, "errored": 0, "incomplete": 0, "total": 6}
    assert metrics["output_token_count"]["successful"]["total_sum"] == generated == 6 * 16
    assert metrics["time_to_first_token_ms"]["successful"]["min"] > 0
    assert set((tmp_path / "addresses").read_text().split()) == {server.http_address}
