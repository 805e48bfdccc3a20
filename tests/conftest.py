import os
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
import torch
from hub import Hub
from huggingface_hub import constants
from hypothesis import settings

from softprompt import engine
from softprompt.cli import main
from softprompt.engine import embedder

# Tiny tensors only lose time to threads. The processes that tests start stay off the network.
torch.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
EXAMPLES = int(os.environ.get("EXAMPLES", 40))
"""How many cases each property is tried on. Raise it to fuzz."""
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=EXAMPLES
)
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
    monkeypatch.setattr(embedder, "load_embedder", lambda _: (model.bert, tokenizer))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, folders):
    """Runs a command in a folder that holds the model gpt2 and data.csv."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").symlink_to(folders["gpt2"])
    tiny.write(tmp_path / "data.csv", tiny.moods())

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def repos(tmp_path, monkeypatch, folders):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        # transformers keeps a client, which would go on using an earlier address.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        monkeypatch.chdir(tmp_path)
        (tmp_path / "tiny-gpt2").symlink_to(folders["gpt2"])
        yield server.repos
        server.shutdown()
