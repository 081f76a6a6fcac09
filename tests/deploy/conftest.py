import json
import shutil

import pytest

from tests.deploy.chart import Helm
from tests.deploy.cluster import Cluster, Namespace
from tests.deploy.daemons import Daemons
from tests.deploy.node import Node
from tests.support.tiny_model import TINY_CONFIG


@pytest.fixture(scope="package")
def helm(tmp_path_factory):
    """With no cluster."""
    return Helm(tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="package")
def cluster():
    with Daemons() as running:
        yield Cluster(running)


@pytest.fixture
def daemons():
    with Daemons() as running:
        yield running


@pytest.fixture
def namespace(cluster, tmp_path):
    return Namespace(cluster, tmp_path)


@pytest.fixture(scope="package")
def tiny_dir(smollm2_dir, tmp_path_factory):
    """The tiny model with a real tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | {"vocab_size": 49152}))
    shutil.copy(smollm2_dir / "tokenizer.json", folder)
    return folder


@pytest.fixture
def node(namespace, bin_dir, tiny_dir, tmp_path):
    with Node(namespace, bin_dir, tmp_path, {"models": tiny_dir.parent}) as running:
        yield running
