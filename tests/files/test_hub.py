"""The real `huggingface_hub`, against a stand-in for the Hub on this machine."""

import json
import re

import pytest
import tiny
from hub import Hub
from huggingface_hub import ModelCard

import softprompt as sp
from softprompt.cli import main


def test_push_and_load_by_id_and_revision(repos, capsys):
    model = sp.PromptModel.from_pretrained("tiny-gpt2")
    task = sp.Task("```\n---\n# <script>{text}", {"up": "good", "down": "bad"})
    model.add_task("mood", task, sp.PromptTuning(3))
    history = sp.Trainer(model, "mood", 2, progress=False).fit(tiny.moods(), tiny.moods())
    with pytest.raises(sp.SoftpromptError, match="others can't load"):
        model.push_task("mood", "me/mood")
    assert not repos
    first = model.push_task("mood", "me/mood", backbone="tiny-gpt2")
    before = model.predict_proba(tiny.TEXTS, "mood")
    tiny.jiggle(model)
    model.save_task("mood", "later.safetensors")
    assert main(["push", "later.safetensors", "me/mood", "--backbone", "tiny-gpt2"]) == 0
    second = json.loads(capsys.readouterr().out)["revision"]

    model.load_task("me/mood", "new")
    model.load_task("me/mood", "old", revision=first)
    assert model.predict_proba(tiny.TEXTS, "old") == before
    assert model.predict_proba(tiny.TEXTS, "new") == model.predict_proba(tiny.TEXTS, "mood")
    assert repos["me/mood"]["private"]

    old, new = (repos["me/mood"]["commits"][c]["README.md"].decode() for c in (first, second))
    assert ModelCard(old).data.base_model == "tiny-gpt2"
    assert f'"loss": {round(history.best["mood"]["loss"], 4)}' in old
    assert "scores" not in new  # They were another prompt's.
    assert "<script>" not in re.sub(r"(?ms)^(`{3,})\w+\n.*?\n\1$", "", old)
    exec(re.search(r"(?s)```python\n(.*?)\n```", new)[1])
    assert capsys.readouterr().out == f"{model.predict(['Your text'], 'mood')}\n"


def test_a_public_repository_is_never_written_unasked(repos):
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD)
    model.push_task("mood", "me/open", private=False, backbone="tiny-gpt2")
    model.add_task("secret", tiny.ECHO)
    with pytest.raises(sp.SoftpromptError, match="is public"):
        model.push_task("secret", "me/open", backbone="tiny-gpt2")
    assert len(repos["me/open"]["commits"]) == 1


def test_pushing_in_public_opens_a_private_repository_or_says_why_not(repos):
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD)
    model.push_task("mood", "me/mood", backbone="tiny-gpt2")
    repos["me/mood"]["settings_forbidden"] = True
    with pytest.raises(sp.SoftpromptError, match=r"pushed, but me/mood is still private.*admin"):
        model.push_task("mood", "me/mood", private=False, backbone="tiny-gpt2")
    repos["me/mood"]["settings_forbidden"] = False
    model.push_task("mood", "me/mood", private=False, backbone="tiny-gpt2")
    assert not repos["me/mood"]["private"]


@pytest.mark.parametrize("embedder", ["/home/secret", "C:\\secret", "../secret", "models/secret"])
def test_no_local_path_is_pushed(repos, embedder, tmp_path):
    (tmp_path / "models/secret").mkdir(parents=True)
    model = sp.PromptModel.from_pretrained("tiny-gpt2")
    model.add_task("mood", tiny.MOOD.replace(embedder=embedder))
    with pytest.raises(sp.SoftpromptError, match="others can't load"):
        model.push_task("mood", "me/mood", backbone="them/gpt2")
    assert not repos

    model.save_task("mood", "mood.safetensors")
    command = "push mood.safetensors me/mood --backbone them/gpt2 --embedder them/encoder"
    assert main(command.split()) == 0
    [files] = repos["me/mood"]["commits"].values()
    for content in files.values():
        assert b"them/encoder" in content
        assert b"secret" not in content and tmp_path.parent.name.encode() not in content


def test_a_peft_adapter_loads_by_id_and_a_wrong_id_says_so(repos, tmp_path):
    model = tiny.model("gpt2")
    model.add_task("ours", tiny.MOOD, sp.PrefixTuning(2))
    model.export_task("ours", "folder")
    repos["them/adapter"] = {"private": False, "commits": {}}
    Hub.commit(repos["them/adapter"], {p.name: p.read_bytes() for p in tmp_path.glob("folder/*")})
    assert model.load_task("them/adapter", task=tiny.MOOD) == "adapter"
    assert model.predict_proba(tiny.TEXTS, "adapter") == model.predict_proba(tiny.TEXTS, "ours")
    for source, revision, message in [
        ("them/nothing", None, "can't be fetched"),
        ("them/adapter", "v9", "can't be fetched"),
        ("folder/nothing", None, "no such file"),
        ("folder", "main", "is a path"),
    ]:
        with pytest.raises(sp.SoftpromptError, match=message):
            model.load_task(source, revision=revision)


def test_a_folder_of_prompts_is_refused_with_their_names(tmp_path):
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD)
    model.save_task("mood", tmp_path / "mood.safetensors")
    with pytest.raises(sp.SoftpromptError, match=r"a folder that holds 'mood\.safetensors'"):
        model.load_task(tmp_path)
