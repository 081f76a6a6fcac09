import random
import subprocess

import pytest

from tests.schema.generated import KEYS, STRINGS, random_value
from tests.schema.replies import Constrained
from tests.text.conftest import Probe

TAGS = {
    "gemma4": {b'<|"|>', b"<|tool_call>", b"<tool_call|>"},
    "qwen3_coder": {b"\n</parameter>", b"</function>", b"<parameter="},
    **{name: {b"<arg_key>", b"</arg_key>", b"<arg_value>", b"</arg_value>"} for name in ("glm45", "glm47")},
}


def small_vocabulary(calls="qwen3_coder"):
    """Every byte, and pieces of JSON and of calls, so that tokens span the boundaries between a grammar's rules."""
    rng = random.Random(0)
    tokens = {bytes([byte]) for byte in range(256)} | TAGS[calls]
    tokens |= {text.encode() for text in STRINGS + KEYS if text}
    for _ in range(150):
        value = {key: random_value(rng) for key in rng.sample(KEYS, 2)}
        text = Constrained.text_of(value, rng.choice([None, None, "hermes", calls])).encode()
        for _ in range(3):
            start = rng.randrange(len(text))
            tokens.add(text[start : start + rng.choice([2, 2, 3, 4, 6, 20])])
    return sorted(tokens)


@pytest.fixture(scope="module")
def probe(test_bin_dir):
    with subprocess.Popen([test_bin_dir / "schema_probe"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        probe = Probe(process)
        probe.vocabulary(hex_tokens=[token.hex() for token in small_vocabulary()])
        yield probe
    assert process.returncode == 0
