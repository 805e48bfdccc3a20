"""What goes wrong around a command gives the right answer or one line, and loses nothing."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from child_process import CAPPED, linux_only, python
from safetensors.numpy import save_file
from saved import header_of

import softprompt as sp
from softprompt.files.prompt_file import PromptFile

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")
TRAIN = "train --model gpt2 --data data.csv --steps 2 --output p"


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
        "header": {"instruction": "a" * 42 * 2**20},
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
