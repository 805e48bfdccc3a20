import os

import pytest
import tiny
import torch
from hypothesis import settings

# Tiny tensors only lose time to threads, and no test may need the network.
torch.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A saved model of each kind."""
    root = tmp_path_factory.mktemp("models")
    for family in tiny.KINDS:
        for part in tiny.backbone(family):
            part.save_pretrained(root / family)
    return {family: root / family for family in tiny.KINDS}
