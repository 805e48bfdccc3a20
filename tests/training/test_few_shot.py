"""A sentence encoder that learns from a few rows of each label."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from runs import crash, interrupt_at
from sklearn.covariance import ShrunkCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import softprompt as sp
from softprompt.engine.head import COSINE_SCALE
from softprompt.training import few_shot

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")

PETS = sp.Task("{text}", ["cat", "dog"])
PLACES = ["sat", "sat on the mat", "is good", "was very bad", "or not"]
ROWS = [{"text": f"the {pet} {place}", "label": pet} for pet in PETS.labels for place in PLACES]


def pet_model(task=PETS):
    model = tiny.sentence_encoder("bert")
    model.add_task("t", task, sp.PrefixTuning(2))
    return model


def fit(model, rows=ROWS, **options):
    return sp.Trainer(model, "t", steps=4, progress=False, **options).fit(rows)


def test_the_discriminant_decides_nearly_as_scikit_learns_does():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(400) % 4
    means = 1 + 0.3 * torch.randn(4, 32, generator=generator)
    noise = torch.linspace(0.1, 1, 32) * torch.randn(400, 32, generator=generator)
    embeddings = F.normalize(means[labels] + noise)
    vectors, bias = few_shot.discriminant(embeddings[:40], F.one_hot(labels[:40]).float())
    found = (COSINE_SCALE * embeddings @ vectors.T + bias).argmax(1).numpy()

    covariance = ShrunkCovariance(shrinkage=few_shot.SHRINKAGE / (1 + few_shot.SHRINKAGE))
    reference = LinearDiscriminantAnalysis(solver="lsqr", covariance_estimator=covariance)
    expected = reference.fit(embeddings[:40].numpy(), labels[:40].numpy()).predict(embeddings)
    assert (found == expected).mean() > 0.95  # It gives up the direction that all rows share.


def test_rows_that_are_all_alike_give_finite_vectors():
    vectors, bias = few_shot.discriminant(F.normalize(torch.ones(2, 8)), torch.eye(2))
    assert vectors.isfinite().all() and bias.isfinite().all()


def test_the_last_step_fits_the_vectors_to_the_trained_embeddings():
    model = pet_model()
    fit(model, bits=32)
    prompt = model.bound_task("t").prompt()
    examples = model.collate(ROWS, "t").examples
    inputs = [sp.engine.ModelInput(prompt, example) for example in examples]
    data = sp.engine.label_features(model.runner, inputs)
    vectors, bias = few_shot.discriminant(F.normalize(data.features), data.targets)
    torch.testing.assert_close(prompt.label_vectors, vectors, atol=1e-3, rtol=0)
    torch.testing.assert_close(prompt.label_bias, bias, atol=1e-2, rtol=0)
    assert not model.encoder("t").label_head.is_untrained


@pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")
def test_a_label_with_no_rows_keeps_a_finite_vector():
    model = pet_model(sp.Task("{text}", ["cat", "dog", "food"]))
    fit(model)
    [probs] = model.predict_proba(["food"])
    assert sum(probs.values()) == pytest.approx(1)


def test_an_interrupted_run_resumes_to_the_same_prompt(tmp_path):
    whole, broken, resumed = pet_model(), pet_model(), pet_model()
    fit(whole)
    interrupt_at(broken, 3, crash)
    with pytest.raises(MemoryError):
        fit(broken, output=tmp_path / "out", checkpoint_seconds=0)
    fit(resumed, output=tmp_path / "out")
    assert resumed.encoder("t")().digest() == whole.encoder("t")().digest()
