"""What goes wrong around a command gives the right answer or one line, and loses nothing."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.numpy import save_file
from test_prompt_files import header_of

import softprompt as sp
from softprompt.files.prompt_file import PromptFile

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")
TRAIN = "train --model gpt2 --data data.csv --steps 2 --output p"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


@pytest.mark.parametrize("command", ["train --model gpt2", "predict --prompt p"])
@pytest.mark.parametrize("content", ["", "text,label\n", "text,label\n" + "a,up\n" * 1100 + '"a'])
def test_a_failed_run_leaves_the_earlier_output(command, content, run):
    run(TRAIN)
    Path("bad.csv").write_text(content)
    Path("out").write_bytes(earlier := Path("p").read_bytes())
    before = set(Path().iterdir())
    assert "bad.csv" in run(f"{command} --data bad.csv --output out", 1).err.splitlines()[-1]
    assert Path("out").read_bytes() == earlier and set(Path().iterdir()) == before


def test_odd_cells_are_answered_in_order(run):
    texts = ["", "a cat " * 200_000, "🙂👩‍👩‍👧", "猫がいる", "قطة", "a\nb"]
    tiny.write(Path("data.csv"), [{"text": t, "label": g} for t in texts for g in ("up", "down")])
    assert "cut" in run(TRAIN).err
    lines = run("predict --prompt p --data data.csv").out.splitlines()
    assert [json.loads(line)["text"] for line in lines[::2]] == texts


@pytest.mark.parametrize("family", tiny.KINDS)
@pytest.mark.parametrize("method", [sp.PrefixTuning, sp.PromptTuning])
def test_a_prompt_and_input_longer_than_the_model(family, method):
    model = tiny.model(family)
    model.add_task("mood", tiny.MOOD, method(8))
    with pytest.warns(sp.SoftpromptWarning, match="cut"):
        long, longer = model.predict_proba(["a cat " * 1000, "a cat " * 2000])
    assert long == pytest.approx(longer)


def test_running_out_of_memory_is_one_line(run, monkeypatch):
    monkeypatch.setattr(sp.Trainer, "fit", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert run(TRAIN, 1).err.splitlines()[-1].startswith("error: Out of memory")


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=120, **options)


def test_a_kill_while_saving_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "p").write_text("earlier")
    code = """
import os, pathlib, sys
from softprompt.files.atomic import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(10**6))
    os.kill(os.getpid(), 9)
"""
    assert python(code, path).returncode == -signal.SIGKILL and path.read_text() == "earlier"


CAPPED = """
import resource, sys
from softprompt.cli import main
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
sys.exit(main(sys.argv[1:]))
"""


@linux_only
def test_a_full_disk_under_standard_output_is_one_line(run):
    run(TRAIN)
    with Path("/dev/full").open("w") as full:
        done = python(CAPPED, "inspect", "p", stdout=full)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space" in done.stderr


@linux_only
def test_files_past_the_limits_are_refused_under_a_cap_on_memory_and_time(run):
    run(f"{TRAIN} --method prompt")
    header, tensors = header_of(Path("p")), PromptFile.read(Path("p")).tensors
    many = [{"text": "a" * 10**6, "label": "up"}]
    tasks = {
        "soft": {"template": "{soft:999999999}{text}"},
        "fields": {"template": "{text}" * 10**5},
        "shown": {"template": "{text}" * 100, "demonstrations": many},
        "draws": {"draws": 10**9},
        "beams": {"generation": {"num_beams": 10**9}},
        "header": {"instruction": "a" * 2**24},
    }
    for name, change in tasks.items():
        changed = header | {"task": header["task"] | change}
        save_file(tensors, name, {"softprompt": json.dumps(changed)})
    long = {"embeddings": np.zeros((5000, 32), np.float32)}
    save_file(long, "long", {"softprompt": json.dumps(header)})
    os.truncate("p", 2**32)
    names = [*tasks, "long", "p"]
    done = python(CAPPED, "inspect", *names)
    assert done.returncode == 1
    assert [line.split(":")[1] for line in done.stderr.splitlines()] == [
        f" Can't use {name}" for name in names
    ]


def test_a_file_cannot_bring_in_a_pickle_or_code(run):
    model = sp.PromptModel.from_pretrained("gpt2")
    for part in (model.backbone.config, model.tokenizer):
        part.save_pretrained("theirs")
    torch.save(model.backbone.state_dict(), "theirs/pytorch_model.bin")
    run("write --model theirs --template {text} --output p")
    assert "model.safetensors" in run("predict --prompt p --data data.csv", 1).err
    Path("theirs/code.py").write_text("open('ran', 'w')")
    config = {"model_type": "theirs", "auto_map": {"AutoConfig": "code.Config"}}
    Path("theirs/config.json").write_text(json.dumps(config))
    assert "custom code" in run("predict --prompt p --data data.csv", 1).err
    assert not Path("ran").exists()


def test_a_prompt_replaces_only_a_prompt(tmp_path):
    model, weights = tiny.model("gpt2"), tmp_path / "model.safetensors"
    model.backbone.save_pretrained(tmp_path)
    model.add_task("mood", sp.Task("{text}", ["good", "bad"]), sp.PromptTuning(2))
    before = weights.read_bytes()
    with pytest.raises(sp.SoftpromptError, match="not a prompt file, and would be lost"):
        model.save_task("mood", weights)
    with pytest.raises(sp.SoftpromptError, match="not a prompt file, and would be lost"):
        sp.Trainer(model, "mood", output=weights).fit([])
    assert weights.read_bytes() == before

    model.save_task("mood", own := tmp_path / "mood.safetensors")
    whole = own.read_bytes()
    for kept in (0, 100):
        own.write_bytes(whole[:kept])
        model.save_task("mood", own)
        assert own.read_bytes() == whole
