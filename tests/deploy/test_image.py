"""The Dockerfile's own steps in debootstrap roots, and the chart's pods in what they make."""

import os
import shlex
import shutil
import subprocess

import pytest

from tests.deploy.chart import ROOT, TINY_MODEL
from tests.deploy.dockerfile import Builder

pytestmark = pytest.mark.full

# The server starts, a client runs once it is ready, and SIGTERM must end the server cleanly.
SESSION = """
set -e
{server} >&2 &
until curl -sf localhost:8000/ready >/dev/null; do kill -0 $!; sleep 0.2; done
{client}
kill $!
wait $!
"""


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    if not (shutil.which("debootstrap") and shutil.which("ip")):
        pytest.skip("needs Debian's debootstrap and iproute2")
    if subprocess.run(["unshare", "--mount", "--net", "true"], check=False).returncode != 0:
        pytest.skip("needs the right to make namespaces, as root has")
    # With this machine's compiler cache, only what differs from its own build is compiled.
    ccache = subprocess.run(["ccache", "--get-config", "cache_dir"], capture_output=True, text=True, check=True)
    caches = {"/root/.cache/ccache": ROOT / ccache.stdout.strip()}
    folder = tmp_path_factory.mktemp("stages")
    yield Builder(ROOT / "deploy/Dockerfile", ROOT, folder, os.environ, caches)
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def image(builder, request):
    return builder.build(request.param)


@pytest.fixture
def model(smollm2_dir, tmp_path):
    return shutil.copytree(smollm2_dir, tmp_path / "model")


def test_it_is_not_root_and_holds_no_toolchain(image):
    assert image.run("id -un; command -v cc python3 cmake || true", {}, sealed=True) == "sfi\n"


def test_it_has_every_library_that_the_worker_needs(image):
    libraries = image.run("ldd /opt/sfi/bin/sfi-worker", {}, sealed=True)
    assert "not found" not in libraries
    assert ("libcublas" in libraries) == (image.root.name == "cuda")


def test_its_entrypoint_serves_a_model_to_other_machines(image, model):
    server = shlex.join([*image.entrypoint, "/model", "--device", "cpu", "--max-model-len", "1K"])
    client = "sfi chat --target 127.0.0.2:50051 --temperature 0 --max-tokens 16 'What is the capital of France?'"
    assert "Paris" in image.run(SESSION.format(server=server, client=client), {"/model": model}, sealed=True)


def test_it_runs_the_charts_pods_as_they_are_rendered(image, helm, model, tmp_path):
    objects = helm.render(
        {"device": "cpu", "model": TINY_MODEL["model"] | {"path": ""}, "config": {"max_model_len": "1K"}}
    )
    pod = objects["Deployment/sfi"]["spec"]["template"]["spec"]
    assert image.user == "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    (server,), (test,) = pod["containers"], objects["Pod/sfi-test"]["spec"]["containers"]

    mounts = {mount["mountPath"]: tmp_path / mount["name"] for mount in server["volumeMounts"]}
    assert mounts["/models"] == model
    for folder in mounts.values():
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
    for name, text in objects["ConfigMap/sfi"]["data"].items():
        (tmp_path / "config" / name).write_text(text)
    mounts["/etc/hosts"] = tmp_path / "hosts"
    mounts["/etc/hosts"].write_text("127.0.0.1 localhost\n127.0.0.2 sfi sfi-headless\n")

    def command(container):
        variables = [f"{variable['name']}={variable['value']}" for variable in container["env"]]
        return shlex.join(["env", *variables, *container["command"], *container.get("args", [])])

    output = image.run(SESSION.format(server=command(server), client=command(test)), mounts, sealed=True)
    assert "gRPC is serving" in output
