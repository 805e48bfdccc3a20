"""Loading a backbone by name: its files, dtype and device."""

import json
import os
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from accelerate import dispatch_model
from hub import Hub
from transformers import modeling_utils

import softprompt as sp
from softprompt.engine import loading


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(model):
    model.add_task("t", tiny.ECHO, replace=True)
    return model.logits(tiny.TEXTS[:2], "t")


def plain_logits(backbone, model):
    rows = model.inputs(tiny.TEXTS[:2], "t")
    return torch.stack([backbone(torch.tensor([r.example.tokens])).logits[0, -1] for r in rows])


def with_lora(folder):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)


@pytest.fixture
def llama(tmp_path):
    return save(tmp_path / "llama", *tiny.backbone("llama"))


@pytest.fixture
def no_pickles(monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("A pickle was opened."))


@pytest.mark.filterwarnings("ignore:The following device_map keys")
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_backbone_with_offloaded_layers(family, tmp_path):
    backbone, tokenizer = tiny.backbone(family)
    last = "model.layers.1" if family == "llama" else "model.decoder.layers.1"
    device_map = {name: "cpu" for name in backbone.state_dict() if not name.startswith(last)}
    dispatch_model(backbone, {**device_map, last: "disk"}, main_device="cpu", offload_dir=tmp_path)
    results = []
    for model in (tiny.model(family), sp.PromptModel(backbone, tokenizer)):
        model.add_task("t", tiny.MOOD, sp.PrefixTuning(3))
        model(model.collate(tiny.moods())).loss.backward()
        results.append([p.grad for p in model.prompts.parameters()])
    assert backbone.get_submodule(last).self_attn.q_proj.weight.is_meta
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_backbone_gives_nearly_the_same_gradient(bits, tmp_path):
    backbone, tokenizer = tiny.backbone("llama", hidden_size=64, intermediate_size=64, head_dim=16)
    save(tmp_path, backbone, tokenizer)
    config = transformers.BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4"
    )
    gradients = []
    for options in ({}, {"quantization_config": config, "device_map": "cpu"}):
        model = sp.PromptModel.from_pretrained(tmp_path, "float32", "cpu", **options)
        if not options:
            model.add_task("t", tiny.ECHO, sp.PromptTuning(8))
            model.save_task("t", tmp_path / "t")
        model.load_task(tmp_path / "t", replace=True)
        model.predict(["the cat"])
        model.encoder("t").unfreeze()
        model(model.collate(tiny.moods())).loss.backward()
        gradients.append(next(model.prompts.parameters()).grad.flatten())
    assert (0.98 if bits == 8 else 0.6) < torch.cosine_similarity(*gradients, dim=0) < 0.999999


def test_rope_that_depends_on_the_batch_is_kept_to_its_fixed_range():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "factor": 5.0,
        "original_max_position_embeddings": 32,
    }
    model = tiny.model(
        "llama", rope_parameters={**rope, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    )
    model.add_task("t", tiny.MOOD)
    with pytest.warns(sp.SoftpromptWarning, match="1 of 2 rows"):
        beside_long = model.predict_proba(["the cat", "a dog " * 50])[0]
    assert beside_long == pytest.approx(model.predict_proba(["the cat"])[0], abs=1e-5)


def test_a_decoder_without_its_head_is_refused(tmp_path):
    backbone, tokenizer = tiny.backbone("llama")
    save(tmp_path, backbone.base_model, tokenizer)
    with pytest.raises(sp.SoftpromptError, match="would be random"):
        sp.PromptModel.from_pretrained(tmp_path)


def test_weights_of_the_wrong_shape_are_named(llama):
    with pytest.raises(sp.SoftpromptError, match=r"down_proj.*other shapes"):
        sp.PromptModel.from_pretrained(llama, intermediate_size=16)


@pytest.mark.parametrize("named_by", ["nothing", "config", "index", "config's index", "adapter"])
@pytest.mark.usefixtures("no_pickles")
def test_a_strangers_model_never_opens_a_pickle(named_by, llama):
    weights = tiny.backbone("llama")[0].state_dict()
    for filename in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(weights, llama / filename)
    index = json.dumps({"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")})
    if named_by in ("nothing", "index"):
        (llama / "model.safetensors").unlink()
    if named_by == "index":
        (llama / "model.safetensors.index.json").write_text(index)
    elif named_by == "config":
        edit_json(llama / "config.json", transformers_weights="adapter_model.bin")
    elif named_by == "config's index":
        (llama / "other.safetensors.index.json").write_text(index)
        edit_json(llama / "config.json", transformers_weights="other.safetensors.index.json")
    elif named_by == "adapter":
        peft.LoraConfig(target_modules=["q_proj"]).save_pretrained(llama)

    with pytest.raises(sp.SoftpromptError, match="only from safetensors"):
        sp.PromptModel.from_pretrained(llama, use_safetensors=True)
    with pytest.raises(sp.SoftpromptError, match="only from safetensors"):
        loading.load_embedder(str(llama))


@pytest.mark.usefixtures("no_pickles")
def test_a_safe_adapter_cannot_bring_a_pickled_base(llama, tmp_path):
    adapter = save(tmp_path / "adapter", with_lora(llama))
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    with pytest.raises(sp.SoftpromptError, match="only from safetensors"):
        sp.PromptModel.from_pretrained(adapter, use_safetensors=True)


def test_a_strangers_config_cannot_name_an_attention_kernel(llama):
    edit_json(llama / "config.json", attn_implementation="stranger/kernel")
    model = sp.PromptModel.from_pretrained(llama, use_safetensors=True)
    assert model.backbone.config._attn_implementation == "sdpa"


def test_shards_of_safetensors_load(tmp_path):
    backbone, tokenizer = tiny.backbone("llama")
    backbone.save_pretrained(tmp_path, max_shard_size="40KB")
    model = sp.PromptModel.from_pretrained(save(tmp_path, tokenizer), use_safetensors=True)
    torch.testing.assert_close(logits(model), plain_logits(backbone, model))


@pytest.fixture
def repos(repos, monkeypatch):
    """The stand-in Hub, which here also answers what transformers asks about a repository."""
    serve_file = Hub.do_GET

    def do_get(handler):
        if "/tree/" in handler.path:
            return handler.reply([])
        if "/revision/" in handler.path:
            name, revision = handler.path.removeprefix("/api/models/").split("/revision/")
            return handler.reply({"id": name, "sha": repos[name].get(revision, revision)})
        return serve_file(handler)

    monkeypatch.setattr(Hub, "do_GET", do_get)
    return repos


def publish(repos, name, folder):
    repos[name] = {"private": False, "commits": {}}
    return Hub.commit(repos[name], {path.name: path.read_bytes() for path in folder.iterdir()})


def test_the_conversion_service_is_never_called(llama, repos, monkeypatch):
    calls = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(modeling_utils, "auto_conversion", lambda *_, **__: calls.append(1))
    publish(repos, "someone/safe", llama)
    sp.PromptModel.from_pretrained("someone/safe", use_safetensors=True)

    (llama / "model.safetensors").unlink()
    torch.save(tiny.backbone("llama")[0].state_dict(), llama / "pytorch_model.bin")
    publish(repos, "someone/pickled", llama)
    with pytest.raises(sp.SoftpromptError, match="only from safetensors"):
        sp.PromptModel.from_pretrained("someone/pickled", use_safetensors=True)
    sp.PromptModel.from_pretrained("someone/pickled")  # The user's own choice.
    assert not calls


def test_a_lora_is_part_of_the_backbone(llama, tmp_path):
    lora = with_lora(llama).eval()
    adapter = save(tmp_path / "adapter", lora)
    by_hand = sp.PromptModel(lora, tiny.tokenizer("llama"))
    by_name = sp.PromptModel.from_pretrained(adapter, use_safetensors=True)
    for model in (by_hand, by_name):
        torch.testing.assert_close(logits(model), plain_logits(lora, model))
        assert not any(weight.requires_grad for weight in model.backbone.parameters())
    assert by_name.identity.name == str(adapter.resolve())
    assert by_name.identity.matches(by_hand.identity)


def test_an_adapter_brings_the_revision_of_its_base(llama, repos, tmp_path):
    lora = with_lora(llama).eval()
    adapter = save(tmp_path / "adapter", lora)
    revision = publish(repos, "someone/base", llama)
    newer = save(tmp_path / "newer", *tiny.backbone("llama", seed=1))
    Hub.commit(repos["someone/base"], {path.name: path.read_bytes() for path in newer.iterdir()})
    base = {"base_model_name_or_path": "someone/base", "revision": revision}
    edit_json(adapter / "adapter_config.json", **base)
    publish(repos, "someone/adapter", adapter)
    model = sp.PromptModel.from_pretrained("someone/adapter", use_safetensors=True)
    torch.testing.assert_close(logits(model), plain_logits(lora, model))


def test_a_peft_prompt_is_no_backbone(llama, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    prompted = peft.get_peft_model(tiny.backbone("llama")[0], config)
    with pytest.raises(sp.SoftpromptError, match="load_task"):
        sp.PromptModel(prompted, tiny.tokenizer("llama"))
    with pytest.raises(sp.SoftpromptError, match="load_task"):
        sp.PromptModel.from_pretrained(save(tmp_path / "prompt", prompted))


def test_a_vision_language_checkpoint_is_loaded_for_its_text(tmp_path):
    tokenizer = tiny.tokenizer("llama")
    config = transformers.Mistral3Config(
        text_config={**tiny.LLAMA, "model_type": "mistral", "vocab_size": len(tokenizer)},
        vision_config={**tiny.BERT, "model_type": "pixtral", "head_dim": 8, "image_size": 32},
    )
    backbone = transformers.Mistral3ForConditionalGeneration(config).eval()
    model = sp.PromptModel.from_pretrained(save(tmp_path, backbone, tokenizer))
    torch.testing.assert_close(logits(model), plain_logits(backbone, model))


def test_byt5s_tokenizer_keeps_its_ids(tmp_path):
    original = transformers.ByT5Tokenizer()
    backbone, _ = tiny.backbone("t5", vocab_size=384)
    model = sp.PromptModel.from_pretrained(save(tmp_path, backbone, original))
    for text in ("a  b\n\tc ", "naïve 猫 🙂", "<0x41>", "a <extra_id_0> b"):
        ids = original(text).input_ids
        assert model.tokenizer(text).input_ids == ids
        assert model.tokenizer.decode(ids) == original.decode(ids)
    cut_in_a_character = original("naïve 猫").input_ids[:-2]
    assert model.tokenizer.decode(cut_in_a_character) == "naïve \ufffd"
    for name, encoder in {"prefix": sp.PrefixTuning(), "prompt": sp.PromptTuning()}.items():
        model.add_task(name, sp.Task("{text}", ["yes", "no"]), encoder)
        assert model.predict(["naïve"], name)[0] in ("yes", "no")


def test_mistral_commons_tokenizer_keeps_its_ids(tmp_path):
    package = Path(pytest.importorskip("mistral_common").__file__).parent
    (tmp_path / "tekken.json").symlink_to(package / "data" / "tekken_240911.json")
    original = transformers.MistralCommonBackend.from_pretrained(tmp_path)
    converted = loading.with_tokenizers_backend(original)
    assert converted.backend_tokenizer.encode("Héllo  12\n").ids == original.encode("Héllo  12\n")


def test_torch_dtype_means_dtype(llama):
    model = sp.PromptModel.from_pretrained(llama, torch_dtype=torch.bfloat16)
    assert model.backbone.dtype == torch.bfloat16
    with pytest.raises(sp.SoftpromptError, match="only dtype"):
        sp.PromptModel.from_pretrained(llama, "float32", torch_dtype=torch.bfloat16)


def test_loading_is_quiet(llama, capfd, caplog):
    capfd.readouterr()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.add_handler(caplog.handler)
    sp.PromptModel.from_pretrained(llama, num_hidden_layers=1)  # transformers would list the rest.
    transformers.logging.remove_handler(caplog.handler)
    assert (capfd.readouterr().err, caplog.text) == ("", "")
    assert transformers.logging.get_verbosity() == verbosity


def test_no_kernels_are_fetched_from_the_hub(llama, monkeypatch):
    requests = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, on, *__: requests.append(on)
    )
    sp.PromptModel.from_pretrained(llama)
    assert requests == [False]


def test_every_rank_gets_its_weights_under_an_fsdp_config(llama, monkeypatch):
    expected = logits(sp.PromptModel.from_pretrained(llama))
    for variable in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING", "LOCAL_RANK"):
        monkeypatch.setenv(variable, "1")
    with monkeypatch.context() as second_rank:
        second_rank.setattr(torch.distributed, "is_initialized", lambda: True)
        second_rank.setattr(torch.distributed, "get_rank", lambda *_: 1)
        second_rank.setattr(torch.distributed, "get_world_size", lambda *_: 2)
        assert modeling_utils.is_fsdp_enabled()
        backbone, tokenizer = loading.load(str(llama), None, "cpu")
    torch.testing.assert_close(logits(sp.PromptModel(backbone, tokenizer)), expected)
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "cuda:0"),
        ({"LOCAL_RANK": "1"}, "cuda:1"),
        ({"LOCAL_RANK": "2"}, "cuda:0"),
        ({"LOCAL_RANK": "1", "ACCELERATE_USE_CPU": "true"}, "cpu"),
        ({"ACCELERATE_USE_CPU": "yes"}, "cpu"),
    ],
)
def test_the_default_device_is_accelerates(variables, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert loading._default_device() == torch.device(expected)
