"""The manual's Python runs, page by page, on a tiny model."""

import re
from pathlib import Path

import pytest
import tiny

import softprompt as sp
from softprompt.training import feeds

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]
pytestmark = pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")


@pytest.fixture
def models(tmp_path, monkeypatch):
    """The models that the code loads."""
    loaded = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sp.PromptModel, "from_pretrained", lambda *_: loaded.append(tiny.model("t5")) or loaded[-1]
    )
    monkeypatch.setattr(feeds, "FEWEST_STEPS", 2)
    for name in ("train.csv", "dev.csv"):
        (tmp_path / name).write_text("text,label\nWho?,human\nWhere?,location\nHow many?,number\n")
    return loaded


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, models):
    names = {}
    exec("\n".join(BLOCK.findall(page.read_text())).replace("steps=150", "steps=2"), names)
    assert any(isinstance(value, sp.Task) for value in names.values()) or models[0].tasks
