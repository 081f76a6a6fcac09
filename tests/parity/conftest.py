import functools

import pytest

from tests.support import random_models
from tests.support.parity_probe import Probe


@pytest.fixture
def probe(test_bin_dir, device):
    return Probe(test_bin_dir / "parity_probe", device)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a recipe's checkpoint, saved on first use."""
    return functools.cache(lambda name: random_models.save(random_models.RECIPES[name], tmp_path_factory.mktemp(name)))
