"""The commands that use a saved prompt."""

import json
import re
import socket
import subprocess
import sys

import pytest
import tiny
from tiny import write

from softprompt.cli.predict import CHUNK_SIZE
from softprompt.files.progress import ProgressFile

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


TRAIN = "train --model gpt2 --data data.csv --steps 3"


def torchrun(line):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port} -m softprompt {line}"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), "--device", "cpu"]
    return subprocess.check_output(command, timeout=300, text=True)


def test_inspect(run, tmp_path):
    run(f"{TRAIN} --validation data.csv --method prompt --length 2 --steps 1 --output a$^$")
    run(f"{TRAIN} --method p-tuning --length 3 --template \x1b[2J{{text}} --output b")
    code = "import sys, softprompt.cli as c; c.main(sys.argv[1:]); print('torch' in sys.modules)"
    shown = subprocess.check_output([sys.executable, "-c", code, "inspect", "a$^$", "b"], text=True)
    assert shown.endswith("False\n") and "\x1b" not in shown
    assert re.search(r'(?s)PromptTuning.*gpt2.*Text: \{text\}.*"down".*"accuracy".*bytes', shown)
    lines = run("inspect a$^$ b --json --words --similarity chart.png").out.splitlines()
    first, second = map(json.loads, lines)
    assert first["similarity"] == [1, second["similarity"][0]] != [1, 1]
    assert len(second["token 3"]) == 5 and (tmp_path / "chart.png").read_bytes()[1:4] == b"PNG"


def test_export_import_and_train_further(run):
    run(f"{TRAIN} --template {{text}} --output ours")
    run("export ours --output peft")
    assert "softprompt import" in run("predict --prompt peft --data data.csv", 1).err
    import_ = "import peft --template {text} --labels down up --output back"
    assert "Name it with --model" in run(import_, 1).err  # An export holds no local path.
    run(f"{import_} --model gpt2")
    predict = "predict --probabilities --data data.csv --prompt"
    assert run(f"{predict} back").out == run(f"{predict} ours").out
    run(f"{TRAIN} --start back --output further")
    assert run(f"{predict} further").out != run(f"{predict} back").out


def test_two_processes_finish_what_one_began_in_order(run, tmp_path, monkeypatch):
    run(f"{TRAIN} --output mood")
    texts = [f"{n} {tiny.TEXTS[n % 5]}" for n in range(3 * CHUNK_SIZE + 3)]
    write(tmp_path / "rows.csv", [{"text": text} for text in texts])
    line = "predict --prompt mood --data rows.csv"
    append = ProgressFile.append

    def append_and_stop(progress, rows):
        append(progress, rows)
        raise KeyboardInterrupt

    monkeypatch.setattr(ProgressFile, "append", append_and_stop)
    run(f"{line} --output out/rows.jsonl", 130)
    assert torchrun(f"{line} --output out/rows.jsonl") == ""
    [output] = (tmp_path / "out").iterdir()
    assert output.read_text() == run(line).out


def test_inspect_says_whether_a_prefix_reads_once(run):
    run(f"{TRAIN} --template {{text}} --read-once --output once")
    run(f"{TRAIN} --template {{text}} --output ordinary")
    assert "reads once    true" in run("inspect once").out
    assert "reads once" not in run("inspect ordinary").out


@pytest.mark.parametrize(
    ("has_vnni", "options", "times"), [(True, "", 1), (True, "--dtype float32", 0), (False, "", 0)]
)
def test_int8_is_suggested_once_where_it_is_much_faster(run, monkeypatch, has_vnni, options, times):
    run(f"{TRAIN} --template {{text}} --output mood")
    monkeypatch.setattr("softprompt.engine.cpu.int8_matmul.has_vnni", lambda: has_vnni)
    monkeypatch.setattr("softprompt.cli.common._MIN_ROWS_FOR_INT8", 1)
    monkeypatch.setattr("softprompt.cli.common._MIN_WIDTH_FOR_INT8", 1)
    messages = run(f"evaluate --prompt mood --data data.csv {options}").err
    assert messages.count("--dtype int8") == times
