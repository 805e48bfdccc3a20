import os
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import settings

from softprompt import engine
from softprompt.tasks import neighbours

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


@pytest.fixture
def stand_ins(monkeypatch):
    """A tiny model of the same kind takes the place of any that is loaded by its Hub name."""
    load = engine.load

    def stand_in(name, *args, **options):
        if Path(name).is_dir():
            return load(name, *args, **options)
        family = next((kind for kind in ("t5", "bert") if kind in name), "gpt2")
        parts = tiny.backbone(family, **{"n_positions": 2048} if family == "gpt2" else {})
        parts[0].config.name_or_path = name
        if family == "t5":  # Or it would never close a gap, and so write no template.
            parts[0].lm_head.weight.data[[2, 5]] *= 3
        return parts

    model, tokenizer = tiny.backbone("bert")
    monkeypatch.setattr(engine, "load", stand_in)
    monkeypatch.setattr(neighbours, "_load", lambda _: (model.bert, tokenizer))
