"""vLLM's flags that set nothing here."""

import pytest


def test_harmless_flags_change_nothing(settings):
    line = (
        "--dtype bfloat16 --block-size 16 --pipeline-parallel-size 1 --enable-chunked-prefill --trust-remote-code "
        "--disable-log-requests --no-enable-log-requests --disable-log-stats --disable-uvicorn-access-log"
    )
    assert settings(*line.split(), "tiny") == settings("tiny")
    assert settings("tiny", *settings.file("dtype: auto\nblock_size: 16\ntrust_remote_code: true")) == settings("tiny")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--dtype half", "--dtype: 'half' is not supported; the choices are auto, bfloat16"),
        ("--block-size 32", "--block-size: '32' is not supported"),
        ("--pipeline-parallel-size 2", "--pipeline-parallel-size: '2' is not supported"),
        ("--no-enable-chunked-prefill", "--no-enable-chunked-prefill: prefill is always chunked"),
        ("--enable-auto-tool-choice=maybe", "true or false"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, arguments, cause):
    assert cause in settings.error("tiny", *arguments.split())
