"""Every example and paper's script runs, on a tiny model and a few made-up rows."""

import inspect
import json
import re
import runpy
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from stories import interpreter, styles

import softprompt as sp

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted({*ROOT.glob("examples/*.py"), *ROOT.glob("benchmarks/papers/*.py")})
EXAMPLES.remove(ROOT / "examples/data.py")
EXAMPLES.remove(ROOT / "benchmarks/papers/shared.py")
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
DATA["banking77"] = DATA["uci_sentiment"] = DATA["lmbff_sst2/16-13"] = DATA["sst2"]
WORDS = ["cat", "dog", "mat", "good"]
INTENTS = [{"text": "a cat", "label": word} for word in WORDS]
PARAPHRASES = [
    {"sentence1": "a cat", "sentence2": word, "score": 4.0, "label": "equivalent"} for word in WORDS
]
# A multiple-choice question draws its wrong options from other rows, so these have more answers.
SCRIPT_DATA = {
    "instruction_tuning": {
        "banking77": INTENTS,
        "hwu64": INTENTS,
        "trec": INTENTS,
        "stsb": PARAPHRASES,
        "mrpc": PARAPHRASES,
        "lama_trex": [{**DATA["lama_trex"][0], "obj_label": word} for word in WORDS],
        "e2e": [{"source": f"food[{word}]", "target": f"a {word}"} for word in WORDS],
        "snli": [
            {**DATA["snli"][0], "label": label}
            for label in ("entailment", "contradiction", "neutral")
        ],
    }
}
PUBLISHED = {
    "auto_templates": {"template": "*cls*_A*mask*_cat.*+sent_0**sep+*"},
    "auto_label_mappings": {"mapping": {"negative": "bad", "positive": "good"}},
}


SCORE = r"-?\d+(\.\d+)?(e-\d+)?"  # Not nan.
PERCENT = r" +\d+\.\d%\n"
SPLITS = rf"{SCORE}\nmean {SCORE}, standard deviation 0\.0\n"
TRIALS = r"(.*\{mask\}.*'accuracy': .*\n)"
AGREEMENT = rf"Against a teacher .*\n.*\n([a-z ]+\d+ +{SCORE}% +{SCORE}\n){{3}}"
# script: (all that it prints, how many prompts it trains)
EXPECTED = {
    "chain_of_thought": (rf"([a-z2 -]+{PERCENT}){{5}}", 0),
    "code_reasoning": (rf"([a-z-]+{PERCENT}){{6}}", 2),
    "distillation": (rf"{AGREEMENT}The teacher's commonest answer:{PERCENT}", 1),
    "distillation_chat": (rf"{AGREEMENT}The student closes {SCORE}% of the gap .*\n", 1),
    "few_shot": (rf"([a-z -]+{PERCENT}){{7}}", 1),
    "hard_and_learned": (rf"(\w+ +\w+ +hard {SCORE}, learned {SCORE}\n){{6}}", 6),
    "instruction_tuning": (rf"((banking77|hwu64)[a-z, -]+{PERCENT}){{8}}", 1),
    "mixed_batch": (r"\['[a-z_]+', .*\]\n", 2),
    "own_method": (rf"accuracy {SCORE} on 64 validation rows .*\n", 1),
    "prompt_search": (rf"{TRIALS}{{6}}plain{PERCENT}best{PERCENT}", 6),
    "style_transfer": (r"(?s:the film .*\n  best:  .+\n  worst: .+\n){2}", 0),
    "transfer": (rf"(\w+ {SCORE}(, |\n)){{3}}from scratch{PERCENT}transferred{PERCENT}", 5),
    "triage": (r"(?s)intent\n.*\ntags\n.*\nentities\n.*\{'intent': .*'entities': \[.*\]\}\n", 3),
    "e2e": (rf"BLEU {SCORE} after 32\.00 epochs, \d+ s\n", 1),
    "ensemble": (rf"mean {SCORE}, best {SCORE}, ensemble {SCORE}\n", 5),
    "lama": (rf"(.*\n){{2}}\| place \| 1 \| 100\.0( \| {SCORE}){{2}} \|\n\| mean .*\n", 1),
    "lmbff_frozen": (SPLITS, 1),
    "lmbff_search": (rf"({SCORE} .*\{{mask\}}.*\n){{8}}([a-z, ]+: mean {SCORE}, .*\n){{8}}", 3),
    "lmbff_tuned": (SPLITS, 0),
    "scale": (rf"(\S+ prompt tuning {SCORE} full tuning {SCORE}\n){{2}}", 2),
}

pytestmark = pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys, stand_ins):
    """Runs a script's `main` at a small size, and returns what it printed."""

    def write_data(data_sets):
        for name, rows in data_sets.items():
            (tmp_path / name).mkdir(parents=True, exist_ok=True)
            for split in ("train", "train_10", "validation", "test", "relations"):
                (tmp_path / name / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    write_data(DATA)
    for name, row in PUBLISHED.items():
        line = json.dumps({"seed": 13, "rank": 0, **row})
        (tmp_path / "lmbff_sst2" / f"{name}.jsonl").write_text(line)
    monkeypatch.chdir(tmp_path)
    small = {"folder": tmp_path, "steps": 2, "rows": 2, "samples": 2, "shots": 2, "splits": 1}
    small["system_file"] = tmp_path / "system.txt"
    small["system_file"].write_text(" ".join(tiny.TEXTS * 2))

    def run(path, **options):
        write_data(SCRIPT_DATA.get(path.stem, {}))
        monkeypatch.syspath_prepend(path.parent)
        script = runpy.run_path(str(path))
        if "WRITING" in script:
            script["WRITING"]["max_new_tokens"] = 8
        parameters = inspect.signature(script["main"]).parameters
        script["main"](**{name: small[name] for name in small if name in parameters}, **options)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_trains_its_prompts_and_reports_their_scores(example, run_example, monkeypatch):
    trained = []
    fit = sp.Trainer.fit

    def recording_fit(trainer, *data, **options):
        history = fit(trainer, *data, **options)
        trained.extend({step["task"] for step in history.steps})
        return history

    monkeypatch.setattr(sp.Trainer, "fit", recording_fit)
    output = run_example(example)
    pattern, prompts = EXPECTED[example.stem]
    assert re.fullmatch(pattern, output), output
    assert len(trained) == prompts


@pytest.mark.parametrize(("answer", "score"), [("3", "100.0%"), ("4", "0.0%")])
def test_chains_of_thought_are_marked_by_their_answers(answer, score, run_example, monkeypatch):
    chain = f"1 and 2. The answer is {answer}."
    monkeypatch.setattr(sp.PromptModel, "generate", lambda _, rows, *a, **k: [chain] * len(rows))
    lines = run_example(ROOT / "examples/chain_of_thought.py", problems="gsm8k").splitlines()
    assert [line.split()[-1] for line in lines] == [score] * 5


def test_no_made_up_sum_is_both_a_worked_example_and_a_question(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    sums = runpy.run_path(str(ROOT / "examples/chain_of_thought.py"))["make_sums"](81, 2, seed=0)
    assert len({problem["question"] for problem in sums}) == 81
    assert {"question": "What is 9 + 4?", "rationale": "9 + 4 = 13.", "answer": 13} in sums


def test_a_published_template_is_read_as_ours(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/papers")
    convert = runpy.run_path(str(ROOT / "benchmarks/papers/lmbff_search.py"))["convert_template"]
    assert convert("*cls**sent_0*_It_was*mask*.*sep+*") == "{text} It was {mask}."
    assert convert(PUBLISHED["auto_templates"]["template"]) == "A {mask} cat. {text}"


def test_programs_are_marked_by_what_they_print(run_example, monkeypatch):
    program = styles.STYLES["abstract"](STORY)
    monkeypatch.setattr(sp.PromptModel, "predict", lambda _, rows, task: [program] * len(rows))
    output = run_example(ROOT / "examples/code_reasoning.py", ways="abstract")
    assert output.split() == ["abstract", "50.0%"]  # One of the two rows has another answer.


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
