import ast
import math
import re
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
import tiny

import softprompt as sp
from softprompt import recipes

TASK = sp.Task("text: {text}\nit was", {"up": "good", "down": "bad"})


def test_a_draw_is_balanced_and_seeded():
    rows = [row for row in tiny.moods(48) if row["label"] == "up"] + tiny.moods(8)
    draws = [recipes.draw(TASK, rows, 6, seed=seed).demonstrations for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    assert Counter(row["label"] for row in draws[2]) == {"up": 3, "down": 3}


def test_orders_are_ranked_by_how_evenly_they_predict(monkeypatch):
    model, task = tiny.model("gpt2"), recipes.draw(TASK, tiny.moods(), 3)
    assert len(recipes.order_by_entropy(model, task)) == 6 and not model.tasks
    even = task.demonstrations[::-1]

    def predict(rows, name):
        return ["up", "down" if model.tasks[name].demonstrations == even else "up"]

    monkeypatch.setattr(model, "predict", predict)
    assert recipes.order_by_entropy(model, task, ["a", "b"])[0].demonstrations == even


def test_a_comparison_holds_each_prompts_own_score():
    model, rows = tiny.model("gpt2"), tiny.moods()
    tasks = recipes.variants(TASK, rows, shots=2, sets=3, orders=2)
    model.add_task("last", tasks[-1])
    scores = recipes.compare(model, rows, {"hard": tasks, "loaded": ["last"]})
    assert len(scores["hard"]) == 6 and list(model.tasks) == ["last"]
    assert scores["hard"][-1] == scores["loaded"][0] == model.evaluate(rows)["accuracy"]


def test_a_comparison_needs_one_metric():
    model, rows = tiny.model("gpt2"), tiny.moods(4)
    with pytest.raises(sp.SoftpromptError, match="'accuracy', 'exact_match' can't be compared"):
        recipes.compare(model, rows, {"labels": TASK, "text": sp.Task("{text}", target="label")})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: recipes.compare(m, tiny.moods(), [TASK]), "title: tasks or names"),
        (lambda m: recipes.draw("t", tiny.moods(), 2), "Expected a Task"),
        (lambda m: recipes.across([([], [])], lambda *_: {}), "one number"),
        (lambda m: recipes.rerank(m, ["a"], "t", len), "list of scorers"),
        (lambda m: recipes.rerank(m, ["a"], "t", [lambda *_: 1], seed=0), "a score for each"),
    ],
)
def test_a_misused_recipe_says_what_it_expected(call, message):
    model = tiny.model("gpt2")
    model.add_task("t", sp.Task("{text}", generation={"max_new_tokens": 4}))
    with pytest.raises(sp.SoftpromptError, match=message):
        call(model)


def test_a_comparison_reads_a_row_once_for_a_prompt_and_its_calibrated_form(monkeypatch):
    model, rows = tiny.model("gpt2"), tiny.moods()
    plain = recipes.variants(TASK, rows, shots=2, sets=3)
    groups = {"plain": plain, "calibrated": [task.replace(calibrate=True) for task in plain]}
    apart = {title: recipes.compare(model, rows, {0: tasks})[0] for title, tasks in groups.items()}
    forward = Mock(wraps=model.runner.forward)
    monkeypatch.setattr(model.runner, "forward", forward)
    assert recipes.compare(model, rows, groups) == apart
    assert apart["plain"] != apart["calibrated"]
    rows_read = sum(len(call.args[0]) for call in forward.call_args_list)
    # Three inputs calibrate a set, and three more each row that is left out of its demonstrations.
    assert 3 <= rows_read <= 3 * (len(rows) + 3 + 2 * 3)


@pytest.mark.parametrize(
    ("chain", "number", "words"),
    [
        ("3 + 4 = 7. The answer is $1,200.50. Then 9", "1200.5", "$1,200.50"),
        ("The answer is 1/2.", "0.5", "1/2"),
        ("The Answer is: -3.0\nQ: 5", "-3", "-3.0"),
        ("It is 10-2", "2", None),
        ("so 100. The answer is New York.", "100", "new york"),
        ("no idea", None, None),
        ("The answer is St. Louis. It is on a river.", None, "st. louis"),
        ("The answer is Main St. It is near.", None, "main st"),
        ("The answer is J. K. Rowling.", None, "j. k. rowling"),
        ("The answer is Dr. John F. Kennedy Jr.", None, "dr. john f. kennedy jr"),
        ("The answer is the U.S. Navy. Ships sail.", None, "the u.s. navy"),
        ("The answer is B. Paris is larger.", None, "b"),
        ("The answer is example.com. Go there.", None, "example.com"),
    ],
)
def test_answers_are_extracted(chain, number, words):
    assert (recipes.final_number(chain), recipes.final_words(chain)) == (number, words)


def test_samples_vote_and_share_one_reading_of_their_question():
    model, tokens = tiny.model("gpt2"), []
    worked = {"question": "one", "rationale": "it is", "answer": 1}
    model.add_task("t", recipes.chain_of_thought([worked], generation={"max_new_tokens": 1}))
    model.runner.stacks[0].embedding.register_forward_pre_hook(
        lambda _, x: tokens.append(len(x[0]))
    )
    [result] = recipes.reason(model, ["a cat " * 30], "t", 100, extract=lambda c: c[:1], seed=0)
    assert tokens == [len(model.inputs(["a cat " * 30])[0].example.tokens)]
    assert result.votes == Counter(chain[0] for chain in result.chains if chain)
    assert result.votes[result.answer] == max(result.votes.values()) < 100


def test_chains_are_sampled_even_if_their_task_decodes_greedily():
    model = tiny.model("gpt2")
    worked = {"question": "one", "rationale": "it is", "answer": 1}
    greedy = {"max_new_tokens": 4, "do_sample": False}
    model.add_task("t", recipes.chain_of_thought([worked], generation=greedy))
    [result] = recipes.reason(model, ["a cat"], "t", 8, seed=0)
    assert len(set(result.chains)) > 1


def test_with_no_examples_a_second_call_asks_for_the_answer():
    model = tiny.model("gpt2")
    model.add_task("t", recipes.chain_of_thought(generation={"max_new_tokens": 4}))
    [[chain]] = [result.chains for result in recipes.reason(model, ["a cat"], "t")]
    thought, ending = model.generate(["a cat"])[0], "\nTherefore, the answer is"
    model.add_task("raw", sp.Task("{text}"))
    text = f"Q: a cat\nA: Let's think step by step. {thought}{ending}"
    assert chain == f"{thought}{ending} {model.generate([text], 'raw', max_new_tokens=16)[0]}"


@pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")
def test_candidates_are_ranked_by_the_product_of_their_scores(folders):
    model = tiny.model("gpt2")
    model.add_task("write", tiny.ECHO)
    model.add_task("mood", TASK)
    scorers = [
        recipes.label_scorer(model, "mood", "up"),
        recipes.fluency_scorer(model),
        recipes.similarity_scorer("text", str(folders["bert"])),
    ]
    rankings = recipes.rerank(
        model, ["a cat", "dog"], "write", scorers, 4, max_new_tokens=3, seed=0
    )
    for source, ranked in zip(["a cat", "dog"], rankings, strict=True):
        scores = [
            math.prod(s([{"text": source}], [text])[0] for s in scorers) for text, _ in ranked
        ]
        assert len(ranked) == 4 and scores == sorted(scores, reverse=True)
        assert [score for _, score in ranked] == pytest.approx(scores, rel=1e-3)
    with pytest.raises(sp.SoftpromptError, match="negative"):
        recipes.rerank(model, ["a"], "write", [lambda _, texts: [-1] * len(texts)], seed=0)


def test_vllm_is_given_the_tasks_decoding_options():
    model = tiny.model("gpt2")
    generation = {"max_new_tokens": 7, "stop_strings": "\n", "repetition_penalty": 1.2}
    model.add_task("t", tiny.ECHO.replace(generation=generation))
    greedy = {
        "max_tokens": 7,
        "min_tokens": 0,
        "repetition_penalty": 1.2,
        "stop": ["\n"],
        "stop_token_ids": [model.tokenizer.eos_token_id],
        "temperature": 0,
    }
    assert recipes.vllm_sampling_params(model) == greedy
    sampled = {**greedy, "temperature": 1, "top_k": 5, "top_p": 1, "seed": 3}
    assert recipes.vllm_sampling_params(model, "t", top_k=5, seed=3) == sampled
    with pytest.raises(sp.SoftpromptError, match="no beam search"):
        recipes.vllm_sampling_params(model, num_beams=2)


def test_recipes_use_only_a_models_public_attributes():
    internals = {"runner", "bound_task", "vocabulary", "renderer"}
    paths = list(Path(recipes.__file__).parent.rglob("*.py"))
    violations = []
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(node, ast.Attribute):
                continue
            is_private = re.match("_[a-z]", node.attr) and ast.unparse(node.value) != "self"
            if node.attr in internals or is_private:
                violations.append(f"{path.name}:{node.lineno}: {ast.unparse(node)}")
    assert paths
    assert violations == []
