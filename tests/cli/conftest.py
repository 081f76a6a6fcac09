import json
import os
import subprocess

import pytest

from tests.cli.mock_hub import TINY_CONFIG

INHERITED = ("PATH", "LD_LIBRARY_PATH", "ASAN_OPTIONS", "UBSAN_OPTIONS")


class Settings:
    """Runs what `sfi serve` does before it starts workers, in a folder and an environment of its own."""

    def __init__(self, program, folder):
        self.program = program
        self.folder = folder
        # Offline, so that only a test that names a mock hub makes a connection.
        self.env = {name: os.environ[name] for name in INHERITED if name in os.environ}
        self.env |= {"HOME": str(folder), "HF_HUB_OFFLINE": "1"}

    def start(self, *arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [self.program, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=self.env | (env or {}), text=True, **options)

    def _run(self, arguments, options):
        with self.start(*arguments, **options) as process:
            try:
                output, self.log = process.communicate(timeout=120)
            finally:
                process.kill()
        return process.returncode, output

    def __call__(self, *arguments, **options):
        status, output = self._run(arguments, options)
        assert status == 0, self.log
        return json.loads(output)

    def error(self, *arguments, **options):
        """The line that the refusal ends with."""
        status, output = self._run(arguments, options)
        assert status == 1, output + self.log
        return self.log.splitlines()[-1]

    def file(self, contents):
        """The arguments that read a configuration file with these contents."""
        (self.folder / "sfi.yaml").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return "--config", "sfi.yaml"


@pytest.fixture
def settings(test_bin_dir, tmp_path):
    """Its folder holds a model named `tiny`, of which there is only config.json."""
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "config.json").write_text(json.dumps(TINY_CONFIG))
    return Settings(test_bin_dir / "print_serve_settings", tmp_path)
