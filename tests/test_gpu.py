"""A second device against the CPU, which test_equivalence holds to the plain computation.

These tests run on a GPU if there is one. Otherwise test_second_device.py runs them on a stand-in.
`make gpu` runs them without conftest.py, so they need no package beyond the model's and pytest.
"""

import json
import operator
import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import kinds
import mixed
import pytest
import tiny
import torch

import softprompt as sp

STAND_IN = os.environ.get("SOFTPROMPT_STAND_IN")
"""`full` runs every case on the stand-in, and `quick` a family for each way of placing tokens."""
DEVICE = torch.device("cuda", 0)
FAMILIES = [*tiny.FAMILIES, *tiny.PADDED]
PRECISIONS = [("float32", "no"), ("float32", "bf16"), ("float32", "fp16"), ("bfloat16", "no")]
# A family, or `pooled` for a sentence encoder, and a kind of task. MPNet and LFM2 run padded.
TASK_CASES = [("pooled", "labels"), ("bert", "multi_label"), ("bert", "answer")]
TASK_CASES += [("mpnet", "spans"), ("lfm2", "conversation")]
if STAND_IN != "quick":
    TASK_CASES += [("pooled", "multi_label"), ("pooled", "tags"), ("bert", "threshold")]
    TASK_CASES += [("llama", "regression"), ("llama", "choices"), ("llama", "conversation")]
if STAND_IN:
    import second_device

    second_device.register()
    DEVICE = torch.device(second_device.NAME, 0)
if STAND_IN == "quick":
    FAMILIES = [*tiny.KINDS, "gemma2", "bart", "lfm2"]
    PRECISIONS = [("float32", "no")]

pytestmark = [
    pytest.mark.skipif(not getattr(torch, DEVICE.type).is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning"),
]

MOOD = sp.Task("{text} it was", {"up": "good", "down": "bad"})
ECHO = tiny.ECHO.replace(generation={"max_new_tokens": 4})
METHODS = [sp.PrefixTuning, sp.PromptTuning, sp.PTuning]
WITHOUT_PREFIX = ["mamba", "rwkv", "longformer", "fnet"]


@pytest.fixture(autouse=True)
def fixed_temperature(monkeypatch):
    """The search for a temperature needs scipy, and only its grading can touch the device."""

    def grade_once(grade):
        return 1.0 if grade(1.5) is None else 1.5

    monkeypatch.setattr("softprompt.training.temperature.fit_temperature", grade_once)


def on_device(family, dtype="float32"):
    backbone, tokenizer = tiny.backbone(family)
    return sp.PromptModel(backbone.to(DEVICE, getattr(torch, dtype)), tokenizer)


def positive_probs(model, task="mood"):
    return [probs["up"] for probs in model.predict_proba(tiny.TEXTS, task)]


def share_equal(predictions, references):
    """A metric for any kind of task. Some of the usual ones need other packages."""
    return sum(map(operator.eq, predictions, references)) / len(references)


def run_mixed_batch(model, family):
    """Return the losses, gradients and predictions of a batch with a row of every method."""
    names = list(model.tasks)
    is_masked = family in tiny.MASKED | tiny.PADDED_MASKED
    pool = mixed.rows_for("bert" if is_masked else family)
    rows = [pool[index % len(pool)] for index in range(len(names))]
    output = model(model.collate(rows, names))
    gradients = torch.autograd.grad(output.loss, list(model.prompts.parameters()))
    # A gradient is zero where a local window keeps the prompt from the answer.
    scaled = [(g / g.abs().max().clamp_min(1e-12)).flatten().cpu() for g in gradients]
    predictions = [model.predict(rows, names, max_new_tokens=4)]
    if not is_masked:
        predictions.append(model.predict(rows, names, max_new_tokens=4, num_beams=3))
    return output.losses.cpu(), torch.cat(scaled), predictions


def test_the_device_refuses_what_a_gpu_refuses():
    tensor = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(2)
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2)[tensor.long()]
    with pytest.raises(RuntimeError, match="device"):
        torch.multinomial(tensor, 1, generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        tensor.numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_moved_model_agrees_with_the_cpu(family, monkeypatch):
    if family in WITHOUT_PREFIX:
        monkeypatch.delitem(mixed.METHODS, "prefix")
        monkeypatch.delitem(mixed.METHODS, "prefix-mlp")
    model = mixed.loaded.__wrapped__(family)
    *expected_tensors, expected_predictions = run_mixed_batch(model, family)
    model.to(DEVICE)
    assert model.device == DEVICE
    *tensors, predictions = run_mixed_batch(model, family)
    torch.testing.assert_close(tensors, expected_tensors, atol=1e-3, rtol=1e-3)
    assert predictions == expected_predictions


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_sampling_is_seeded_and_does_not_depend_on_the_batch(family):
    model = on_device(family)
    model.add_task("echo", ECHO, sp.PrefixTuning(2))
    options = {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    texts = model.generate(tiny.TEXTS, seed=0, **options)
    assert model.generate(tiny.TEXTS[:2], seed=0, **options) == texts[:2]
    assert model.generate(tiny.TEXTS, seed=1, **options) != texts


@pytest.mark.parametrize(("dtype", "precision"), PRECISIONS)
@pytest.mark.parametrize(("family", "method"), list(zip(tiny.KINDS, METHODS, strict=True)))
def test_a_trained_prompt_answers_alike_on_the_cpu(family, method, dtype, precision, tmp_path):
    model = on_device(family, dtype)
    model.add_task("mood", MOOD, method(4))
    rows = tiny.moods(8)
    path = tmp_path / "mood.safetensors"
    trainer = sp.Trainer(
        model,
        "mood",
        8,
        8,
        output=path,
        mixed_precision=precision,
        validate_every=4,
        progress=False,
    )
    history = trainer.fit(rows, rows)
    assert history.steps[-1]["loss"] < history.steps[0]["loss"]
    assert model.device == DEVICE

    cpu_model = tiny.model(family)
    cpu_model.load_task(path)
    model.load_task(path, replace=True)
    tolerance = 1e-3 if dtype == "float32" else 0.1
    assert positive_probs(model) == pytest.approx(positive_probs(cpu_model), abs=tolerance)


@pytest.mark.parametrize(("family", "kind"), TASK_CASES)
def test_each_kind_of_task_trains_and_reports_as_on_the_cpu(family, kind, tmp_path):
    def train(device):
        model = tiny.sentence_encoder() if family == "pooled" else tiny.model(family)
        model.to(device)
        model.add_task(kind, kinds.TASKS[kind], sp.PrefixTuning(2))
        trainer = sp.Trainer(model, kind, 2, 4, metrics=share_equal, progress=False)
        return model, trainer.fit(kinds.ROWS[:8], kinds.ROWS[:8]).steps[0]["loss"]

    model, first_loss = train(DEVICE)
    cpu_model, expected_loss = train("cpu")
    assert first_loss == pytest.approx(expected_loss, abs=0.02)

    model.save_task(kind, tmp_path / "prompt.safetensors")
    cpu_model.load_task(tmp_path / "prompt.safetensors", kind, replace=True)
    rows = kinds.LONG_ROWS
    if kind != "regression":  # Its numbers are compared below, within a tolerance.
        assert model.predict(rows, kind) == cpu_model.predict(rows, kind)
    report = model.report(rows, kind, share_equal)
    expected = cpu_model.report(rows, kind, share_equal)
    assert report.calibration_error == pytest.approx(expected.calibration_error, abs=1e-3)
    assert report.errors == pytest.approx(expected.errors, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_tasks_that_read_a_text_once_train_and_answer_as_on_the_cpu(family):
    def train(model):
        for seed, name in enumerate(["mood", "other"]):
            model.add_task(name, MOOD, sp.PrefixTuning(2, seed=seed, read_once=True))
        # The rows come round twice, so the last step takes their texts from the cache.
        trainer = sp.Trainer(model, ["mood", "other"], 2, 4, bits=32, progress=False)
        trainer.fit(dict.fromkeys(model.tasks, tiny.moods(4)))
        return model.logits(tiny.TEXTS * 2, ["mood", "other"] * len(tiny.TEXTS)).cpu()

    torch.testing.assert_close(
        train(on_device(family)), train(tiny.model(family)), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_a_rounded_prompt_answers_as_its_file_does_wherever_it_is_moved(bits, tmp_path):
    model = on_device("gpt2")
    model.add_task("mood", MOOD, sp.PrefixTuning(3))
    path = tmp_path / "mood.safetensors"
    sp.Trainer(model, "mood", 2, 4, output=path, bits=bits, progress=False).fit(tiny.moods(4))
    model.load_task(path, "saved")
    for device in (DEVICE, "cpu"):
        model.to(device)
        assert positive_probs(model) == pytest.approx(positive_probs(model, "saved"), abs=1e-5)


@pytest.mark.parametrize(("family", "method"), [("llama", sp.PrefixTuning), ("t5", sp.PTuning)])
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(family, method, tmp_path):
    def train(path, interrupt_at=None):
        model = on_device(family)
        model.add_task("echo", ECHO.replace(generation={"max_new_tokens": 1}), method(3))
        validations = []

        def metric(predictions, references):
            validations.append(predictions)
            if len(validations) == interrupt_at:
                signal.raise_signal(signal.SIGINT)
            return 0.0

        options = {"validate_every": 2, "gradient_checkpointing": True, "progress": False}
        trainer = sp.Trainer(model, "echo", 4, 2, output=path, metrics=metric, **options)
        history = trainer.fit(tiny.moods(), tiny.moods(2))
        return [step["loss"] for step in history.steps], len(validations)

    expected_losses, all_validations = train(tmp_path / "unbroken.safetensors")
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "resumed.safetensors", interrupt_at=2)
    losses, later_validations = train(tmp_path / "resumed.safetensors")
    assert later_validations < all_validations
    assert losses == expected_losses


def test_recipes_agree_with_the_cpu():
    def run_recipes(model):
        model.add_task("mood", MOOD, sp.PromptTuning(3))
        model.add_task("copy", MOOD, sp.recipes.start_from(model, "mood"))
        sp.recipes.ensemble(model, "both", ["mood", "copy"])
        [request] = sp.recipes.vllm_requests(model, ["a cat"], "mood")
        [task] = sp.recipes.search_label_words(model, MOOD, tiny.moods(8), 1, pool=5)
        choices = (
            model.predict(tiny.TEXTS, "both"),
            sp.recipes.nearest_words(model, "mood", 1),
            task,
        )
        return request["prompt_embeds"], choices

    embeddings, choices = run_recipes(on_device("gpt2"))
    expected_embeddings, expected_choices = run_recipes(tiny.model("gpt2"))
    torch.testing.assert_close(embeddings, expected_embeddings)
    assert choices == expected_choices


def test_a_server_gives_the_offline_answers():
    pytest.importorskip("fastapi")
    from server import serving

    model = on_device("llama")
    model.add_task("mood", MOOD, sp.PromptTuning(3))
    model.add_task("echo", ECHO, sp.PrefixTuning(3))
    texts = tiny.TEXTS[:4]
    tasks = ["mood", "echo"] * 2

    def post(text, task):
        body = json.dumps({"task": task, "rows": [text]}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/predict", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)["results"][0]["prediction"]

    with serving(model) as port, ThreadPoolExecutor(4) as clients:
        predictions = list(clients.map(post, texts, tasks))
    assert predictions == model.predict(texts, tasks)


def test_a_backbone_loads_onto_the_device_by_default(tmp_path):
    for part in tiny.backbone("llama"):
        part.save_pretrained(tmp_path)
    model = sp.PromptModel.from_pretrained(tmp_path)
    cpu_model = sp.PromptModel.from_pretrained(tmp_path, device="cpu")
    assert (model.device.type, cpu_model.device.type) == (DEVICE.type, "cpu")
    model.add_task("mood", MOOD)
    cpu_model.add_task("mood", MOOD)
    assert positive_probs(model) == pytest.approx(positive_probs(cpu_model), abs=1e-3)
