"""Every example and paper's script runs, on a tiny model and a few made-up rows."""

import inspect
import json
import runpy
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from stories import interpreter, styles

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted({*ROOT.glob("examples/*.py"), *ROOT.glob("benchmarks/paper_*.py")})
EXAMPLES.remove(ROOT / "examples/data.py")
STORY = {
    "story": "Ann went back to the hall. Ann picked up the key there. Bo moved to the yard. "
    "Ann travelled to the shed. Ann put down the key. Ann journeyed to the yard.",
    "question": "Where is the key?",
    "answer": "shed",
}
DATA = {
    "sst2": [{"text": t, "label": g} for t in tiny.TEXTS for g in ("negative", "positive")],
    "babi_qa2": [STORY, {**STORY, "answer": "yard"}],
    "gsm8k": [{"question": "one and two", "rationale": "add", "answer": "3"}],
    "ud_ewt_pos": [{"tokens": ["a", "cat"], "tags": ["DET", "NOUN"]}],
    "pud_en_fr": [{"source": "a cat", "target": "un chat"}],
    "lama_trex": [
        {"relation": "P19", "sub_label": "a cat", "obj_label": "mat"}
        | {"label": "place", "template": "[X] sat on [Y] ."}
    ],
    "trec": [{"text": "a cat", "label": "entity"}, {"text": "one", "label": "number"}],
    "cola": [{"text": "a cat", "label": "acceptable"}],
    "e2e": [{"source": "a cat", "target": "the cat sat"}],
    "snli": [{"premise": "a cat", "hypothesis": "a dog", "label": "neutral"}],
    "copa": [
        {
            "premise": "a",
            "question": "cause",
            "choice1": "cat",
            "choice2": "dog",
            "label": "choice1",
        }
    ],
    "stsb": [{"sentence1": "a cat", "sentence2": "a dog", "score": 2.0}],
}
DATA["uci_sentiment"] = DATA["lmbff_sst2/16-13"] = DATA["sst2"]


@pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example(example, tmp_path, monkeypatch, capsys, stand_ins):
    for name, rows in DATA.items():
        (tmp_path / name).mkdir(parents=True)
        for split in ("train", "validation", "test", "relations"):
            (tmp_path / name / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(example.parent)
    names = runpy.run_path(str(example))
    names.get("WRITING", {})["max_new_tokens"] = 8
    small = {"folder": tmp_path, "steps": 2, "rows": 2, "samples": 2, "shots": 2, "splits": 1}
    names["main"](
        **{k: v for k, v in small.items() if k in inspect.signature(names["main"]).parameters}
    )
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("style", styles.STYLES)
def test_each_styles_right_program_gives_the_answer(style):
    assert interpreter.run(f"{styles.LIBRARY}\n{styles.STYLES[style](STORY)}") == "shed"


@pytest.mark.parametrize(
    "program",
    [
        "import os\nprint('a')",
        "print(__import__('os'))",
        "print(a.__class__)",
        "print(a.facts)",
        "print(f'{a}')",
        "print('a' * 9**99)",
        "while a: pass",
        "a.inventory.append(b)\nfor x in a.inventory: a.inventory.append(x)\nprint('a')",
        "def f(): f()\nf()\nprint('a')",
        "def f(x): pass\nf()\nprint('a')",
        "a.inventory.remove(b)\nprint('a')",
        "a.inventory.append(a.inventory)\nprint('a')",
        "print(" + "[" * 5000,
        "print(a" + ".carrier" * 5000 + ")",
        "print('a')\0",
    ],
    ids=range(15),
)
def test_a_bad_program_is_a_wrong_answer(program):
    assert interpreter.run(program) is None


@given(st.data())
def test_no_rearrangement_of_a_program_crashes_the_interpreter(data):
    lines = f"{styles.LIBRARY}\n{styles.comment(STORY)}".split("\n")[1:]
    lines = [line.strip() for line in lines if not line.endswith(":")]
    swaps = {"Ann": "key.location", '"hall"': "[Bo]", "who": "None"}
    program = "\n".join(data.draw(st.lists(st.sampled_from(lines), max_size=12)))
    word = data.draw(st.sampled_from(list(swaps)))
    assert isinstance(interpreter.run(program.replace(word, swaps[word], 1)), str | None)
