"""Carries out a Dockerfile without a container engine. A stage is a folder, and its base is made by debootstrap."""

import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

# How this machine reaches its packages, and the flags and locale that its compiler cache was filled with.
PASSED_TO_STEPS = re.compile(
    r"(?i)(https?|no)_proxy|PIP_INDEX_URL|CMAKE_BUILD_PARALLEL_LEVEL|SFI_WARNINGS_AS_ERRORS|LANG|LC_\w+"
)
ISOLATED = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]  # so no mount or process outlives a step


@dataclass
class Image:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"})
    user: str = "0:0"
    workdir: str = "/"
    entrypoint: list | None = None

    def inside(self, path):
        return self.root / os.path.join(self.workdir, path).lstrip("/")

    def run(self, script, mounts, env=None, sealed=False):
        """Runs a shell script in it. A sealed one has a read-only root, and no network but a loopback of its own."""
        setup = [["mount", "--bind", self.root, self.root], ["mount", "-t", "proc", "proc", self.inside("/proc")]]
        for target, source in mounts.items():
            if source.is_dir():
                self.inside(target).mkdir(parents=True, exist_ok=True)
            else:
                self.inside(target).touch()
            setup.append(["mount", "--bind", source, self.inside(target)])
        if sealed:
            setup += [["mount", "-o", "remount,bind,ro", self.root], ["ip", "link", "set", "lo", "up"]]
        variables = [f"{name}={value}" for name, value in (self.env | (env or {})).items()]
        enter = ["exec", "chroot", f"--userspec={self.user}", self.root, "env", "-i", "-C", self.workdir, *variables]
        outer = "\n".join(shlex.join(map(str, line)) for line in [*setup, [*enter, "sh", "-c", script]])
        command = [*ISOLATED, *(["--net"] if sealed else []), "sh", "-ec", outer]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=7200).stdout


class Builder:
    def __init__(self, dockerfile, context, folder, arguments, caches):
        """`caches` gives the folder for each cache mount's target."""
        self._context, self._folder, self._arguments, self._caches = context, folder, arguments, caches
        lines = re.sub(r"^#.*\n", "", dockerfile.read_text(), flags=re.MULTILINE).replace("\\\n", "")
        _, *parts = re.split(r"^FROM (\S+) AS (\S+)\n", lines, flags=re.MULTILINE)
        self._stages = {
            name: (base, steps) for base, name, steps in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        }
        self._built = {"${BASE_IMAGE}": self._bootstrap()}

    def _bootstrap(self):
        root = self._folder / "debian"
        subprocess.run([*ISOLATED, "debootstrap", "--variant=minbase", "bookworm", root], check=True)
        shutil.copy("/etc/hosts", root / "etc")
        for leftover in [*root.glob("var/cache/apt/archives/*.deb"), *root.glob("var/lib/apt/lists/*_*")]:
            leftover.unlink()
        return Image(root)

    def build(self, name):
        if name not in self._built:
            base, steps = self._stages[name]
            parent = self.build(base)
            image = replace(parent, root=self._folder / name, env=dict(parent.env))
            subprocess.run(["cp", "-a", parent.root, image.root], check=True)
            arguments = {}
            for step in filter(None, steps.splitlines()):
                self._apply(image, arguments, *step.split(maxsplit=1))
            self._built[name] = image
        return self._built[name]

    def _apply(self, image, arguments, instruction, rest):
        match instruction:
            case "ARG":
                name, _, default = rest.partition("=")
                arguments[name] = self._arguments.get(name, default)
            case "ENV":
                image.env |= dict(word.split("=", 1) for word in rest.replace("$PATH", image.env["PATH"]).split())
            case "WORKDIR":
                image.workdir = rest
                image.inside(".").mkdir(exist_ok=True)
            case "USER":
                image.user = rest
            case "ENTRYPOINT":
                image.entrypoint = json.loads(rest)
            case "COPY":
                self._copy(image, *rest.split())
            case "RUN":
                self._run(image, arguments, rest)
            case _:
                assert instruction == "EXPOSE", f"{instruction} is not implemented here"

    def _copy(self, image, *words):
        *flags, source, target = words
        if flags:
            (stage,) = [flag.removeprefix("--from=") for flag in flags]
            shutil.copytree(self.build(stage).inside(source), image.inside(target), symlinks=True)
            return
        ignored = shutil.ignore_patterns(*(self._context / ".dockerignore").read_text().split())

        def at_the_top(folder, names):
            return ignored(folder, names) if Path(folder) == self._context else []

        shutil.copytree(self._context / source, image.inside(target), True, at_the_top, dirs_exist_ok=True)

    def _run(self, image, arguments, rest):
        cache, script = re.fullmatch(r"(?:--mount=type=cache,target=(\S+))?(.*)", rest).groups()
        mounts = {"/run/machine.crt": Path(ssl.get_default_verify_paths().cafile)}
        mounts |= {cache: self._caches[cache]} if cache else {}
        env = {name: value for name, value in os.environ.items() if PASSED_TO_STEPS.fullmatch(name)}
        print(image.run(script, mounts, env | arguments | {"HOME": "/root", "PIP_CERT": "/run/machine.crt"}))
