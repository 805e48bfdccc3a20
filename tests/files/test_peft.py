"""PEFT's folders and arrays, both ways, against the real library."""

import copy
import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import softprompt as sp
from softprompt import engine
from softprompt.files.peft import Adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FAMILIES = ["gpt2", "llama", "qwen3", "gemma", "mistral", "t5", "flan_t5", "bart"]
CONFIGS = {
    "prompt": (peft.PromptTuningConfig, {}),
    "p-tuning": (peft.PromptEncoderConfig, {"encoder_hidden_size": 8}),
    "prefix": (peft.PrefixTuningConfig, {}),
    "prefix-mlp": (peft.PrefixTuningConfig, {"prefix_projection": True, "encoder_hidden_size": 8}),
}
ANSWER = (20, 21, 22)


def adapter(model, method, folder):
    config, options = CONFIGS[method]
    if model.backbone.config.model_type == "t5" and "prefix" in method:
        options = {**options, "token_dim": 48}  # PEFT would take a head's size from the width.
    kind = "SEQ_2_SEQ_LM" if model.backbone.config.is_encoder_decoder else "CAUSAL_LM"
    torch.manual_seed(1)
    config = config(task_type=kind, num_virtual_tokens=3, **options)
    peft.get_peft_model(copy.deepcopy(model.backbone), config).save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logits(model, folder, text):
    peer = peft.PeftModel.from_pretrained(copy.deepcopy(model.backbone), folder).eval()
    ids = model.tokenizer(tiny.ECHO.template.format(text=text)).input_ids
    if decoder_start_ids := model.runner.spec.decoder_start_ids:
        inputs = {"input_ids": ids, "decoder_input_ids": [*decoder_start_ids, *ANSWER[:-1]]}
    else:
        inputs = {"input_ids": [*ids, *ANSWER[:-1]]}
    inputs = {name: torch.tensor([values]) for name, values in inputs.items()}
    return peer(**inputs, attention_mask=torch.ones_like(inputs["input_ids"])).logits[0, -3:]


@torch.no_grad()
def our_logits(model, texts, names):
    rows = [
        engine.ModelInput(prompt, replace(example, answers=(ANSWER,)))
        for prompt, example in model.inputs(texts, names)
    ]
    reading = model.runner.forward(rows)
    return model.runner.head(reading.states)[reading.answer_index].split(3)


@pytest.mark.parametrize("family", FAMILIES)
def test_imported_prompts_give_pefts_logits_in_a_batch_with_ours(family, tmp_path):
    model = tiny.model(family)
    model.add_task("ours", tiny.ECHO, sp.PrefixTuning(2))
    [alone] = our_logits(model, tiny.TEXTS[:1], ["ours"])
    for method in CONFIGS:
        assert model.load_task(adapter(model, method, tmp_path / method), task=tiny.ECHO) == method
        # A prompt file keeps PEFT's placement.
        model.save_task(method, tmp_path / "saved")
        model.load_task(tmp_path / "saved", replace=True)
    first, *rest = our_logits(model, tiny.TEXTS, list(model.tasks))
    torch.testing.assert_close(first, alone, atol=1e-4, rtol=1e-4)
    for method, text, logits in zip(CONFIGS, tiny.TEXTS[1:], rest, strict=True):
        expected = peft_logits(model, tmp_path / method, text)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
@pytest.mark.parametrize("method", ["prompt", "prefix"])
def test_an_imported_prompt_generates_what_peft_does(family, method, tmp_path):
    model = tiny.model(family)
    model.load_task(adapter(model, method, tmp_path), task=tiny.ECHO)
    peer = peft.PeftModel.from_pretrained(copy.deepcopy(model.backbone), tmp_path).eval()
    inputs = model.tokenizer(tiny.ECHO.template.format(text="a cat"), return_tensors="pt")
    written = peer.generate(**inputs, max_new_tokens=5, min_new_tokens=5)[0, -5:]
    expected = model.tokenizer.decode(written, skip_special_tokens=True).strip()
    assert model.generate(["a cat"], max_new_tokens=5, min_new_tokens=5) == [expected]


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_gives_our_logits_from_an_export(family, tmp_path):
    model = tiny.model(family)
    model.add_task("prompt", tiny.ECHO, sp.PromptTuning(4, before_bos=True))
    model.add_task("p-tuning", tiny.ECHO, sp.PTuning(3, hidden=8, before_bos=True))
    model.load_task(adapter(model, "prefix", tmp_path / "theirs"), task=tiny.ECHO)
    model.encoder("theirs").unfreeze()
    model.add_task(
        "prefix", tiny.ECHO, sp.PrefixTuning(2, decoder_only=family not in tiny.DECODERS)
    )
    tiny.jiggle(model)
    for name in list(model.tasks):
        model.export_task(name, tmp_path / "out" / name)
        [ours] = our_logits(model, ["a cat"], name)
        theirs = peft_logits(model, tmp_path / "out" / name, "a cat")
        torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4)
        model.load_task(tmp_path / "out" / name, "back", tiny.ECHO, replace=True)
        torch.testing.assert_close(our_logits(model, ["a cat"], "back")[0], ours)


@pytest.mark.parametrize(
    ("family", "template", "encoder", "path", "reason"),
    [
        ("gpt2", "{text}", lambda: None, "out", "hard prompt"),
        ("gpt2", "{text} {soft}", lambda: sp.PromptTuning(2), "out", "inside the input"),
        ("lfm2", "{text}", lambda: sp.PrefixTuning(2), "out", "only this model's attention"),
        ("gpt2", "{text}:", lambda: sp.PrefixTuning(2, read_once=True), "out", "read_once"),
        ("gpt2", "{text}", lambda: sp.PrefixTuning(2, label_vectors=True), "out", "label vectors"),
        ("gpt2", "{text}", lambda: sp.PrefixTuning(2), "out.npy", "only input embeddings"),
        ("gpt2", "{text}", lambda: sp.PrefixTuning(2), "out.onnx", "exported as .onnx"),
        ("gpt2", "{text}", lambda: sp.PrefixTuning(2), "out.GGUF", "exported as .GGUF"),
        ("llama", "{text}", lambda: sp.PromptTuning(2), "out", "before_bos=True"),
        ("t5", "{text}", lambda: sp.PrefixTuning(2), "out", "prefix.cross"),
        ("bert", "{text}", lambda: sp.PromptTuning(2), "out", "new head"),
    ],
)
def test_what_cannot_be_exported_is_refused(family, template, encoder, path, reason, tmp_path):
    model = tiny.model(family)
    model.add_task("t", sp.Task(template, ["yes", "no"]), encoder())
    with pytest.raises(sp.SoftpromptError, match=reason):
        model.export_task("t", tmp_path / path)
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_an_earlier_export(tmp_path):
    model = tiny.model("gpt2")
    model.add_task("t", tiny.ECHO, sp.PromptTuning(2))
    for _ in range(2):
        model.export_task("t", tmp_path / "ours")
    weights = adapter(model, "prefix", tmp_path / "theirs") / "adapter_model.safetensors"
    before = weights.read_bytes()
    with pytest.raises(sp.SoftpromptError, match="already holds"):
        model.export_task("t", tmp_path / "theirs")
    assert weights.read_bytes() == before


def configure(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def retensor(folder, **changes):
    path = folder / "adapter_model.safetensors"
    save_file({name: t.clone() for name, t in load_file(path).items()} | changes, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: configure(f, peft_type="LORA"), "LORA"),
        (lambda f: configure(f, task_type="SEQ_CLS"), "SEQ_CLS"),
        (lambda f: configure(f, modules_to_save=["lm_head"]), "modules_to_save"),
        (lambda f: configure(f, from_the_future=3), "from_the_future"),
        (lambda f: configure(f, num_virtual_tokens=2), "3 rows for 2"),
        (lambda f: retensor(f, **{"base_model.score.weight": torch.ones(2)}), "score.weight"),
        (lambda f: retensor(f, prompt_embeddings=torch.ones(3, 31)), "shape"),
        (lambda f: retensor(f, prompt_embeddings=torch.full((3, 32), torch.inf)), "infinity"),
        (lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"), "pickle"),
        (lambda f: (f / "adapter_config.json").write_text("[1]"), "not a PEFT folder"),
        (lambda f: (f / "adapter_config.json").unlink(), "not a PEFT folder"),
    ],
)
def test_what_would_not_be_applied_is_an_error(damage, message, tmp_path):
    model = tiny.model("gpt2")
    damage(adapter(model, "prompt", tmp_path))
    with pytest.raises(sp.SoftpromptError, match=message):
        model.load_task(tmp_path, task=tiny.ECHO)
    assert not model.tasks


def test_a_folder_needs_a_task_and_its_own_backbone(folders, tmp_path):
    model = sp.PromptModel.from_pretrained(folders["gpt2"])
    with pytest.raises(sp.SoftpromptError, match="no template"):
        model.load_task(adapter(model, "prompt", tmp_path))
    configure(tmp_path, base_model_name_or_path="openai-community/gpt2")
    model.load_task(tmp_path, "same", tiny.ECHO)
    configure(tmp_path, base_model_name_or_path="lvwerra/gpt2-imdb")
    with pytest.raises(sp.SoftpromptError, match="gpt2-imdb"):
        model.load_task(tmp_path, "other", tiny.ECHO)
    assert model.load_task(tmp_path, "other", tiny.ECHO, same_backbone=True) == "other"
    assert not Adapter("", "them/gpt2", {}).could_be_for("openai-community/gpt2")


def test_an_adapter_for_another_revision_needs_the_users_word(tmp_path):
    model = tiny.model("gpt2")
    configure(adapter(model, "prompt", tmp_path), revision="main")
    model.load_task(tmp_path, "default", tiny.ECHO)
    configure(tmp_path, revision="step3000")
    with pytest.raises(sp.SoftpromptError, match="revision='step3000'"):
        model.load_task(tmp_path, "early", tiny.ECHO)
    assert model.load_task(tmp_path, "early", tiny.ECHO, same_backbone=True) == "early"


def test_an_imported_prefix_is_contiguous(tmp_path):
    model = tiny.model("gpt2")
    name = model.load_task(adapter(model, "prefix", tmp_path), task=tiny.ECHO)
    assert model.encoder(name)().prefixes["decoder"].is_contiguous()


def test_an_export_holds_its_template_and_labels_but_no_local_path(folders, tmp_path):
    model = sp.PromptModel.from_pretrained(folders["gpt2"])
    task = tiny.MOOD.replace(embedder=str(folders["bert"]), instruction="be brief")
    model.add_task("mood", task, sp.PromptTuning(2))
    model.export_task("mood", tmp_path)
    readme = (tmp_path / "README.md").read_text()
    assert '"review: {text} it was"' in readme and '"up": ["good", "very good"]' in readme
    assert "be brief" in readme
    for path in tmp_path.iterdir():
        assert folders["gpt2"].parent.name.encode() not in path.read_bytes()


def test_an_export_replaces_its_own_readme_but_not_an_edited_one(tmp_path):
    model = tiny.model("gpt2")
    model.add_task("echo", tiny.ECHO, sp.PromptTuning(2))
    model.add_task("mood", tiny.MOOD, sp.PromptTuning(2))
    for name in ("echo", "mood"):
        model.export_task(name, tmp_path)
        assert model.tasks[name].template in (tmp_path / "README.md").read_text()
    (tmp_path / "README.md").write_text("my notes")
    model.export_task("echo", tmp_path)
    assert (tmp_path / "README.md").read_text() == "my notes"
    assert tiny.ECHO.template in (tmp_path / "README-softprompt.md").read_text()


def test_arrays_go_both_ways_and_are_never_unpickled(tmp_path):
    model, path = tiny.model("t5"), tmp_path / "sst2.npy"
    model.add_task("ours", tiny.MOOD, sp.PromptTuning(4))
    tiny.jiggle(model)
    model.export_task("ours", path)
    assert (np.load(path).shape, np.load(path).dtype) == ((4, 32), np.float32)
    assert model.load_task(path, task=tiny.MOOD) == "sst2"
    assert model.predict_proba(tiny.TEXTS, "sst2") == model.predict_proba(tiny.TEXTS, "ours")
    for array in (np.array([{}], object), np.ones(32), np.ones((4, 31)), np.ones((0, 32))):
        np.save(path, array)
        with pytest.raises(sp.SoftpromptError, match=r"sst2\.npy"):
            model.load_task(path, "bad", tiny.MOOD)


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_plain_transformers_gives_our_answer_from_vllm_requests(family):
    model = tiny.model(family)
    model.add_task("lead", tiny.ECHO, sp.PromptTuning(3))
    model.add_task("inside", sp.Task("{soft:1}{text} {soft:2} it"), sp.PTuning(3, hidden=8))
    model.add_task("hard", tiny.ECHO)
    tiny.jiggle(model)
    names, texts = list(model.tasks), tiny.TEXTS[:3]
    answers = [
        model.backbone.generate(inputs_embeds=request["prompt_embeds"][None], max_new_tokens=6)[0]
        for request in sp.recipes.vllm_requests(model, texts, names)
    ]
    expected = [model.tokenizer.decode(a, skip_special_tokens=True).strip() for a in answers]
    assert model.generate(texts, names, max_new_tokens=6) == expected
    model.add_task("prefix", tiny.ECHO, sp.PrefixTuning(2))
    with pytest.raises(sp.SoftpromptError, match="no place for a prefix"):
        sp.recipes.vllm_requests(model, texts, "prefix")


def test_embeddings_export_from_a_model_without_attention(tmp_path):
    model = tiny.model("mamba")
    model.add_task("t", tiny.ECHO, sp.PromptTuning(3))
    model.export_task("t", tmp_path)
    [logits] = our_logits(model, ["fine film"], "t")
    assert torch.allclose(peft_logits(model, tmp_path, "fine film"), logits, atol=1e-4)


def test_a_hybrids_prefix_is_not_exported(tmp_path):
    model = tiny.model("lfm2")
    model.add_task("t", tiny.ECHO, sp.PrefixTuning(3))
    with pytest.raises(sp.SoftpromptError, match="only this model's attention layers"):
        model.export_task("t", tmp_path)


def test_embeddings_that_peft_trained_beside_unscaled_text_are_refused(tmp_path):
    config = transformers.PegasusConfig(vocab_size=500, **tiny.BART)
    backbone = transformers.PegasusForConditionalGeneration(config)
    model = sp.PromptModel(backbone, tiny.tokenizer("roberta"))
    with pytest.raises(sp.SoftpromptError, match="leave out a scale"):
        model.load_task(adapter(model, "prompt", tmp_path), task=tiny.ECHO)
