"""benchmarks/agent_load.py, tiny and on the CPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import agent_load

TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "vocab_size": 1024}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture
def script(pytestconfig, tmp_path):
    def run(flags, status=0):
        # Without site packages, as on a machine that has none.
        command = [sys.executable, "-S", "-m", "benchmarks.agent_load", "--out", tmp_path, "--time-limit", "600"]
        command += [*flags.split(), "--", "--device", "cpu", "--cpu-threads", "1", "--num-gpu-blocks-override", "640"]
        command += ["--hf-overrides", json.dumps(TINY)]
        process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)
        assert process.returncode == status, process.stderr
        return process

    return run


def test_it_makes_the_table_with_a_case_that_overflows_the_pool(script, tmp_path):
    run = script("--cases 1x3Kx2 5x3Kx2 --pause 0 --output-tokens 200 --tool-tokens 40")
    rows = json.loads((tmp_path / "agent_load.json").read_text())["rows"]
    assert [row["policy"] for row in rows] == ["fast", "dense"] * 2
    for row in rows:
        figures = row["figures"]
        assert (figures["slow_share"] == 1) == (row["policy"] == "dense")
    assert rows[0]["figures"]["slow_share"] == pytest.approx(0.025, abs=0.006)
    assert rows[0]["figures"]["later_turns"]["cached_share"] > 0.9
    assert "a pool of 10,240 tokens" in run.stdout
    assert re.search(r"^\| 5 x 3K x 2 \| 171% \| `dense` \|.* \| 100\.0% \| \d+ \| 0 \|$", run.stdout, re.MULTILINE)
    (worker,) = re.findall(r"worker 0 is process (\d+)", (tmp_path / "agent_load-server.log").read_text())
    assert not Path(f"/proc/{worker}").exists()


def test_what_does_not_finish_has_no_figures(script):
    assert "the warm-up under nameless did not finish" in script("--cases 1x1Kx1 --policies nameless", status=1).stderr
    assert "did not" in script("--cases 1x1Kx1 --time-limit 0", status=1).stderr
    cells = agent_load.cells_of({"case": "1 x 1K x 1", "pool_share": 0.5, "policy": "fast", "figures": None})
    assert (cells[3], len(cells)) == ("did not finish", len(agent_load.HEADER))
