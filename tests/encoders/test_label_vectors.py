"""Label vectors for any method: where they start, and how they and a temperature are kept."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

import softprompt as sp
from softprompt.training.label_start import start_label_vectors

PETS = sp.Task("{text}", ["cat", "dog"])
PLACES = ["sat", "sat on the mat", "is good", "was very bad", "or not"]


def rows_about(*labels):
    rows = []
    for label in labels:
        rows += [{"text": f"the {label} {place} {label}", "label": label} for place in PLACES]
    return rows


class OwnMethod(sp.PromptEncoder):
    def build(self, setting):
        self.vectors = torch.nn.Parameter(0.1 * torch.randn(self.length, setting.width))

    def forward(self):
        return sp.Prompt(embeddings=self.vectors)


def plain_embeddings(model, texts):
    """`[texts, hidden]`: unit vectors, by mean pooling over transformers' own forward pass."""
    inputs = [model.tokenizer(text, return_tensors="pt") for text in texts]
    states = [model.backbone(**tokens).last_hidden_state[0] for tokens in inputs]
    return F.normalize(torch.stack([state.mean(0) for state in states]))


def start(model, name, rows):
    examples = model.collate(rows, name).examples
    start_label_vectors(model.runner, model.bound_task(name), examples, max_rows=100)


@pytest.mark.parametrize("method", [sp.PromptTuning, sp.PTuning, sp.PrefixTuning, OwnMethod])
def test_any_method_gets_label_vectors_on_request_and_a_bias_where_it_is_needed(method):
    model = tiny.model("gpt2")
    model.add_task("words", PETS, method(2))
    model.add_task("asked", PETS, method(2, label_vectors=True))
    model.add_task("needed", PETS.replace(multi_label=True), method(2))
    words, asked, needed = (model.encoder(name)() for name in ("words", "asked", "needed"))
    assert words.label_vectors is None
    assert asked.label_vectors.shape == (2, 32) and asked.label_bias is None
    assert needed.label_vectors.requires_grad and needed.label_bias.requires_grad


def test_a_hard_prompt_on_a_sentence_encoder_compares_the_text_with_the_labels_words():
    model = tiny.sentence_encoder("bert")
    model.add_task("t", sp.Task("{text}", {"a": "good_film", "b": ["cat", "dog"]}))
    text, film, cat, dog = plain_embeddings(model, ["the cat sat", "good film", "cat", "dog"])
    cosines = F.normalize(torch.stack([film, cat + dog])) @ text
    [probs] = model.predict_proba(["the cat sat"])
    assert list(probs.values()) == pytest.approx((20 * cosines).softmax(0).tolist(), abs=1e-4)


def test_step_0_on_a_sentence_encoder_is_level_with_logistic_regression():
    model = tiny.sentence_encoder("bert")
    rows = rows_about("cat", "dog", "food")
    model.add_task("t", sp.Task("{text}", {"cat": "a", "dog": "it", "food": "or"}), OwnMethod(1))
    start(model, "t", rows)
    features = plain_embeddings(model, [row["text"] for row in rows]).numpy()
    labels = [row["label"] for row in rows]
    baseline = LogisticRegression(alpha=0.1).fit(features, labels).score(features, labels)
    assert model.evaluate(rows)["accuracy"] >= baseline > 0.5


@pytest.mark.parametrize("family", tiny.KINDS)
def test_the_start_lowers_the_loss_and_repeats_exactly(family):
    model = tiny.model(family)
    rows = rows_about("cat", "dog")
    task = PETS.replace(multi_label=True)
    for name in "ab":
        model.add_task(name, task, sp.PrefixTuning(2, label_vectors=True))
        before = model(model.collate(rows, name)).loss
        start(model, name, rows)
        assert model(model.collate(rows, name)).loss < before
        assert model.bound_task(name).is_untrained
    assert model.encoder("a")().digest() == model.encoder("b")().digest()


def test_vectors_that_stand_in_for_a_language_models_words_are_not_fitted():
    model = tiny.model("gpt2")
    model.add_task("t", PETS, sp.PrefixTuning(2, label_vectors=True))
    expected = model.encoder("t")().digest()
    start(model, "t", rows_about("cat", "dog"))
    assert model.encoder("t")().digest() == expected


def test_vectors_that_were_learned_are_not_fitted_again(tmp_path):
    model = tiny.sentence_encoder("bert")
    model.add_task("trained", PETS, sp.PrefixTuning(2))
    tiny.jiggle(model)
    model.load_task(model.prompt_file("trained"), "loaded")
    model.encoder("loaded").unfreeze()
    expected = model.encoder("trained")().digest()
    for name in ("trained", "loaded"):
        start(model, name, rows_about("cat", "dog"))
        assert model.encoder(name)().digest() == expected
        assert not model.bound_task(name).is_untrained


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_new_label_is_added_and_the_rest_is_kept(multi_label, tmp_path):
    model = tiny.sentence_encoder("bert")
    model.add_task("pets", PETS.replace(multi_label=multi_label), sp.PrefixTuning(2))
    sp.Trainer(model, "pets", steps=3, progress=False).fit(rows_about("cat", "dog"))
    model.save_task("pets", tmp_path / "pets.safetensors")
    with torch.no_grad():
        old = model.encoder("pets")()

    rows = [*rows_about("cat", "dog", "food"), {"text": "fine food", "label": " Food"}]
    name = sp.recipes.add_labels(model, tmp_path / "pets.safetensors", rows, "more")
    before = model(model.collate(rows, name)).loss
    start(model, name, rows)
    new = model.encoder(name)()
    assert model.get_task(name).labels == ["cat", "dog", "food"]
    assert model(model.collate(rows, name)).loss < before
    assert torch.equal(new.label_vectors[:2], old.label_vectors)
    assert torch.equal(new.label_bias[:2], old.label_bias)
    torch.testing.assert_close(new.prefixes, old.prefixes)
    sp.Trainer(model, name, steps=2, progress=False).fit(rows)


def test_a_new_label_needs_rows_of_the_earlier_ones():
    model = tiny.model("gpt2")
    model.add_task("pets", PETS, sp.PromptTuning(2))
    with pytest.raises(sp.SoftpromptError, match="no rows of 'cat', 'dog'"):
        sp.recipes.add_labels(model, "pets", rows_about("food"))
    with pytest.warns(sp.SoftpromptWarning, match="no rows of 'dog'"):
        sp.recipes.add_labels(model, "pets", rows_about("cat", "food"))
    assert model.get_task("pets").labels == ["cat", "dog", "food"]


def test_a_temperature_follows_its_prompt_until_that_changes(tmp_path):
    model = tiny.model("gpt2")
    model.add_task("t", PETS, sp.PromptTuning(2))
    [plain] = model.predict_proba(["the cat"], "t")
    model.bound_task("t").temperature = 2.0
    [softened] = model.predict_proba(["the cat"], "t")
    odds = plain["cat"] / plain["dog"]
    assert softened["cat"] / softened["dog"] == pytest.approx(odds**0.5)

    path = tmp_path / "t.safetensors"
    model.save_task("t", path)
    model.load_task(path, "loaded")
    model.load_task(path, "careful", PETS.replace(threshold=0.9))
    model.load_task(path, "reworded", PETS.replace(template="it was {text}"))
    sp.recipes.ensemble(model, "both", ["t", "loaded"])
    tiny.jiggle(model)
    temperatures = {name: model.bound_task(name).temperature for name in model.tasks}
    assert temperatures == {"t": 1, "loaded": 2, "careful": 2, "reworded": 1, "both": 1}


def test_an_ensemble_keeps_each_members_vectors_and_bias(tmp_path):
    model = tiny.sentence_encoder("bert")
    for seed, name in enumerate("abc"):
        model.add_task(name, PETS.replace(multi_label=True), sp.PrefixTuning(2, seed=seed))
    tiny.jiggle(model)
    sp.recipes.ensemble(model, "all", ["a", "b", "c"])
    model.save_task("all", tmp_path / "all.safetensors")
    model.load_task(tmp_path / "all.safetensors", "loaded")
    *members, voted = model.predict_proba(["the cat"] * 4, ["a", "b", "c", "loaded"])
    probs = [member["cat"] for member in members]
    votes = sum(prob >= 0.5 for prob in probs)
    assert voted["cat"] == pytest.approx((votes + sum(probs) / 3) / 4, abs=1e-4)


def test_vectors_are_not_read_as_those_of_another_kind_of_answer():
    model = tiny.model("gpt2")
    model.add_task("t", PETS, sp.PromptTuning(2, label_vectors=True))
    with pytest.raises(sp.SoftpromptError, match="the same kind of answer"):
        model.load_task(model.prompt_file("t"), "tags", PETS.replace(multi_label=True))


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_hard_prompts_vectors_follow_the_backbones_weights(multi_label):
    model = tiny.sentence_encoder("bert")
    task = PETS.replace(multi_label=multi_label)
    model.add_task("before", task)
    [stale] = model.predict_proba(["the cat sat"], "before")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.backbone.parameters():
            weight.add_(0.05 * torch.randn(weight.shape, generator=generator))
    model.add_task("after", task)
    before, after = model.predict_proba(["the cat sat"] * 2, ["before", "after"])
    assert before == pytest.approx(after, abs=1e-5)
    assert before != pytest.approx(stale, abs=1e-5)
