"""Prompt files that are added, replaced and removed while the server runs."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from server import call, serving, until

import softprompt as sp
from softprompt.serve import PromptFolder, folder


@pytest.fixture(scope="module")
def model():
    return tiny.model("gpt2")


@pytest.fixture(scope="module")
def versions(model, tmp_path_factory):
    """Three files of one task: for each version, its path and its probabilities for "a"."""
    saved, root = {}, tmp_path_factory.mktemp("versions")
    for seed in range(3):
        model.add_task("mood", tiny.MOOD, sp.PrefixTuning(2))
        tiny.jiggle(model, seed)
        path = root / f"{seed}.safetensors"
        model.save_task("mood", path)
        model.load_task(path, replace=True)
        saved[hashlib.sha256(path.read_bytes()).hexdigest()[:12]] = path, model.predict_proba(["a"])
        model.remove_task("mood")
    return saved


def test_a_change_counts_once_it_has_settled_and_a_bad_one_never(model, versions, tmp_path, caplog):
    (first, (first_path, _)), (second, (second_path, _)), _ = versions.items()
    path = tmp_path / "mood.safetensors"
    shutil.copy(first_path, path)
    prompts = PromptFolder(model, tmp_path)

    def settled():
        prompts.refresh()
        prompts.refresh()
        return {name: prompts.find(name).version for name in prompts.names()}, prompts.num_skipped

    path.unlink()  # As `rm` and then `cp` do.
    prompts.refresh()
    assert prompts.find("mood").version == first
    path.write_bytes(second_path.read_bytes()[:-9])
    assert settled() == settled() == ({"mood": first}, 1)
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert str(path) in warning and f"{first} is still served" in warning

    other = tiny.model("t5")
    other.add_task("mood", tiny.MOOD, sp.PromptTuning(2))
    other.save_task("mood", path)
    assert settled() == ({"mood": first}, 1)
    shutil.copy(second_path, path)
    shutil.copy(first_path, tmp_path / "new.safetensors")
    assert settled() == ({"mood": second, "new": first}, 0)
    path.unlink()
    assert settled() == ({"new": first}, 0) and not model.tasks


def test_each_answer_is_that_of_the_version_that_it_names(model, versions, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "POLL_SECONDS", 0.005)
    path = tmp_path / "mood.safetensors"
    shutil.copy(next(iter(versions.values()))[0], path)

    def ask_until(port, wanted):
        def is_answered_by_wanted():
            status, reply = call(port, "/predict", {"task": "mood", "rows": ["a", "a"]})
            assert status == 200
            _, [expected] = versions[reply["versions"]["mood"]]
            for result in reply["results"]:
                assert result["probabilities"] == pytest.approx(expected, abs=1e-5)
            return reply["versions"]["mood"] == wanted

        until(is_answered_by_wanted)

    with serving(model, folder=PromptFolder(model, tmp_path)) as port, ThreadPoolExecutor() as pool:
        for version, (source, _) in [*versions.items()] * 2:
            clients = [pool.submit(ask_until, port, version) for _ in range(3)]
            shutil.copy(source, path)  # In place, so that the file is torn for a moment.
            for client in clients:
                client.result()
            assert call(port, "/v1/models")[1]["data"][0]["version"] == version
        path.unlink()
        until(lambda: call(port, "/v1/models/mood")[0] == 404)


def test_a_task_that_is_replaced_in_python_has_a_new_version(versions):
    model, seen = tiny.model("gpt2"), []
    paths = [path for path, _ in versions.values()]
    with serving(model) as port:
        for path in (paths[0], paths[1], paths[0]):
            model.load_task(path, replace=True)
            seen.append(call(port, "/v1/models/mood")[1]["version"])
    assert seen[0] == seen[2] != seen[1]
