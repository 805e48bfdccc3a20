"""Sentence encoders are pooled as their checkpoints declare, or refused with the reason."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError
from mixed import close
from safetensors.torch import save_file

import softprompt as sp
from softprompt import engine
from softprompt.engine import embedder, pretrained
from softprompt.engine.pooling import save_pooling

PLAIN_POOLINGS = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: F.normalize(torch.arange(1.0, len(states) + 1), 1, 0) @ states,
}
DENSE = {"activation_function": "torch.nn.modules.activation.Tanh"}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def save_checkpoint(folder, pooling, later_modules=(), family="bert"):
    """Save a tiny encoder in sentence-transformers' layout, and return it with its tokenizer."""
    model, tokenizer = tiny.backbone(family)
    encoder = transformers.T5EncoderModel(model.config) if family == "t5" else model.base_model
    encoder.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if pooling is not None:
        modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
        for number, name in enumerate(["Pooling", *later_modules], 1):
            path = f"{number}_{name}"
            modules.append({"type": f"sentence_transformers.models.{name}", "path": path})
        write_json(folder / "modules.json", modules)
        write_json(folder / "1_Pooling/config.json", pooling)
    return encoder.eval(), tokenizer


def save_dense(folder, in_features, config=DENSE):
    torch.manual_seed(0)
    linear = torch.nn.Linear(in_features, 7)
    write_json(folder / "2_Dense/config.json", config)
    save_file(linear.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    return linear


def embeddings(folder):
    model = sp.PromptModel.from_pretrained(str(folder))
    assert model.kind == "sentence-encoder"
    return engine.embed_texts(model.runner, model.tokenizer(tiny.TEXTS).input_ids)


@torch.no_grad()
def plain_embeddings(encoder, tokenizer, pool):
    states = [encoder(torch.tensor([ids]))[0][0] for ids in tokenizer(tiny.TEXTS).input_ids]
    return F.normalize(torch.stack([pool(text_states) for text_states in states]))


@pytest.mark.parametrize(
    ("family", "config", "mode"),
    [
        ("bert", None, "mean"),
        ("bert", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ("roberta", {"pooling_mode": "lasttoken"}, "lasttoken"),
        ("t5", {"pooling_mode_max_tokens": True}, "max"),
        ("mpnet", {"pooling_mode": "cls"}, "cls"),
    ],
)
def test_a_checkpoint_is_pooled_as_it_declares(tmp_path, family, config, mode):
    encoder, tokenizer = save_checkpoint(tmp_path, config, family=family)
    close(embeddings(tmp_path), plain_embeddings(encoder, tokenizer, PLAIN_POOLINGS[mode]))


def test_joined_modes_and_a_dense_layer_reach_the_backbone_the_embedder_and_a_copy(tmp_path):
    folder = tmp_path / "model"
    config = {"pooling_mode": list(PLAIN_POOLINGS)}
    encoder, tokenizer = save_checkpoint(folder, config, ["Dense", "Normalize"])
    linear = save_dense(folder, 32 * len(PLAIN_POOLINGS))

    def pool(states):
        return linear(torch.cat([each(states) for each in PLAIN_POOLINGS.values()])).tanh()

    expected = plain_embeddings(encoder, tokenizer, pool)
    close(embeddings(folder), expected)
    close(torch.from_numpy(embedder.embed(str(folder), tiny.TEXTS)), expected)
    means = embedder.embed(str(folder), tiny.TEXTS, declared_pooling=False)
    close(torch.from_numpy(means), plain_embeddings(encoder, tokenizer, PLAIN_POOLINGS["mean"]))

    # A model that the user loaded with transformers finds its pooling too.
    model = sp.PromptModel(transformers.AutoModel.from_pretrained(folder), tokenizer)
    for part in (model.backbone, tokenizer):
        part.save_pretrained(tmp_path / "copy")
    save_pooling(model.backbone, tmp_path / "copy")
    close(embeddings(tmp_path / "copy"), expected)


def test_a_long_text_is_cut_at_the_checkpoints_length(tmp_path):
    save_checkpoint(tmp_path, {"pooling_mode": "lasttoken"})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 6})
    assert sp.PromptModel.from_pretrained(str(tmp_path)).runner.spec.max_length == 6
    short, long = embedder.embed(str(tmp_path), ["the cat sat on", "the cat sat on the mat"])
    np.testing.assert_allclose(short, long, atol=1e-5)


def test_a_checkpoint_with_a_head_stays_a_masked_lm(tmp_path):
    save_checkpoint(tmp_path, {"pooling_mode": "cls"})
    tiny.backbone("bert")[0].save_pretrained(tmp_path)
    assert sp.PromptModel.from_pretrained(str(tmp_path)).kind == "masked"


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("modules.json", {"type": 1}, "not a list of modules"),
        ("modules.json", [{"type": "custom.Transformer", "path": ""}], "custom.Transformer"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", None, "which is missing"),
        ("2_Dense/config.json", {"activation_function": "custom.Swish"}, "custom.Swish"),
        ("2_Dense/config.json", {**DENSE, "use_residual": True}, "residual"),
        ("2_Dense/model.safetensors", None, "pickles"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "lower case"),
    ],
)
def test_a_pooling_that_cannot_be_run_is_refused(tmp_path, filename, content, message):
    save_checkpoint(tmp_path, {"pooling_mode": "mean"}, ["Dense"])
    save_dense(tmp_path, 32)
    if content is None:
        (tmp_path / filename).unlink()
    else:
        write_json(tmp_path / filename, content)
    with pytest.raises(sp.SoftpromptError, match=message):
        sp.PromptModel.from_pretrained(str(tmp_path))


def test_offline_the_mean_is_taken_only_if_the_hub_had_no_modules_file(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--owner--encoder", "0" * 40
    _, tokenizer = save_checkpoint(cached / "snapshots" / commit, pooling=None)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)

    def load_by_hand():
        return sp.PromptModel(transformers.AutoModel.from_pretrained("owner/encoder"), tokenizer)

    for load in (load_by_hand, lambda: sp.PromptModel.from_pretrained("owner/encoder")):
        with pytest.raises(sp.SoftpromptError, match="has not been downloaded"):
            load()
    (cached / ".no_exist" / commit).mkdir(parents=True)
    (cached / ".no_exist" / commit / "modules.json").touch()
    assert load_by_hand().runner.head.pooling.modes == ("mean",)


@pytest.mark.parametrize(("status", "may_hide"), [(404, False), (503, True)])
def test_a_mirrors_404_shows_that_a_file_is_absent(status, may_hide, monkeypatch):
    def download(*args, **options):
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise LocalEntryNotFoundError("") from cause

    monkeypatch.setattr(pretrained, "hf_hub_download", download)
    assert pretrained.Repository("owner/encoder", {}).may_hide("modules.json") == may_hide
