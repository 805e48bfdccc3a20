"""A saved prompt as the start of another task."""

import tiny
import torch

import softprompt as sp
from softprompt.encoders import SavedPrompt


def test_shared_labels_keep_their_vectors_and_new_ones_start_from_their_words():
    model = tiny.model("gpt2")
    model.add_task(
        "old", sp.Task("{text}", ["red", "green"]), sp.PrefixTuning(2, label_vectors=True)
    )
    tiny.jiggle(model)
    with torch.no_grad():
        old = model.encoder("old")()

    def transferred(labels):
        encoder = SavedPrompt(old, "PrefixTuning", labels=["red", "green"])
        encoder.unfreeze()
        model.add_task("new", sp.Task("{text}", labels), encoder, replace=True)
        return encoder()

    new = transferred(["green", "blue", "red"])
    blue = model.backbone.lm_head.weight[model.tokenizer(" blue").input_ids].mean(0)
    expected = torch.stack([old.label_vectors[1], blue, old.label_vectors[0]])
    torch.testing.assert_close(new.label_vectors, expected)
    torch.testing.assert_close(new.prefixes, old.prefixes)
    assert all(tensor.requires_grad for tensor in new.tensors().values())
    assert transferred(["cat", "dog"]).label_vectors is None
