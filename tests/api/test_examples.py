"""examples/, run as its README says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import from_conda_forge
from tests.support.server import PATIENCE_S, serve

EXAMPLES = Path(__file__).parents[2] / "examples"
KEY = {"SFI_API_KEY": "secret"}


@pytest.fixture(scope="module")
def smollm2(bin_dir, smollm2_dir):
    flags = ["--device", "cpu", "--max-model-len", 2048, "--chat-template", EXAMPLES / "tools.jinja"]
    with serve(bin_dir, smollm2_dir, *flags, env=KEY) as server:
        yield server


def run(*command, **env):
    env = os.environ | KEY | {"no_proxy": "127.0.0.1"} | env
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE_S).stdout


def test_both_agents_call_the_tool_and_answer_from_its_result(smollm2):
    for script, address in (
        ("agent_grpc.py", smollm2.grpc_address),
        ("agent_openai.py", f"http://{smollm2.http_address}/v1"),
    ):
        call, answer = run(sys.executable, EXAMPLES / script, address).split("\nanswer: ")
        assert call == 'call: count_stock {"fruit":"apples"} -> 42 apples are in stock.'
        assert "42" in answer


def test_the_grpcurl_calls(smollm2):
    grpcurl_folder = from_conda_forge("grpcurl", "grpcurl").parent
    output = run(EXAMPLES / "grpcurl.sh", smollm2.grpc_address, PATH=f"{grpcurl_folder}:{os.environ['PATH']}")
    health, info, tokens, *stream = map(json.loads, re.findall(r"^\{.*?^\}", output, re.MULTILINE | re.DOTALL))
    assert (health["status"], info["max_model_len"], len(tokens["token_ids"])) == ("SERVING", 2048, 3)
    assert "".join(response.get("text", "") for response in stream) == "Paris"
