"""Each token's distribution and the loss on it, against transformers' own logits."""

import pytest
import tiny
import torch

import softprompt as sp
from softprompt.engine import token_distributions
from softprompt.tasks.example import TokenProbs
from softprompt.tasks.token_probs import TOKEN_PROBS_COLUMN

TEXT_ROWS = [{"text": text, "target": text} for text in tiny.TEXTS]
WORD_ROWS = [{"text": text, "target": "good"} for text in tiny.TEXTS]
CHAT = sp.Task("{messages}", chat=True)
TURNS = [{"role": ["user", "assistant"][n % 2], "content": tiny.TEXTS[n]} for n in range(4)]
CHAT_ROWS = [{"messages": TURNS}, {"messages": TURNS[:2]}, {"messages": "a cat", "target": "no"}]
CASES = {
    "gpt2": (tiny.ECHO, TEXT_ROWS),
    "bloom": (tiny.ECHO, TEXT_ROWS),
    "t5": (tiny.ECHO, TEXT_ROWS),
    "bert": (tiny.ECHO, WORD_ROWS),
    "llama": (CHAT, CHAT_ROWS),
}


def plain_log_probs(model, example):
    tokens, answer = example.tokens, example.answers[0]
    if model.kind == "masked":
        logits = model.backbone(torch.tensor([tokens])).logits[0, [example.mask_index]]
    elif model.kind == "encoder-decoder":
        decoder_ids = torch.tensor([example.decoder_start_ids + answer[:-1]])
        logits = model.backbone(torch.tensor([tokens]), decoder_input_ids=decoder_ids).logits[0]
    elif example.objective == "next_tokens":
        logits = model.backbone(torch.tensor([tokens])).logits[0]
        logits = logits[torch.tensor(example.token_indices) - 1]
    else:
        logits = model.backbone(torch.tensor([tokens + answer[:-1]])).logits[0, len(tokens) - 1 :]
    return logits.log_softmax(1)


def with_targets(rows, all_log_probs, top):
    with_probs = []
    for row, log_probs in zip(rows, all_log_probs, strict=True):
        values, indices = log_probs.topk(top)
        targets = TokenProbs(indices.int().numpy(), values.exp().numpy())
        with_probs.append({**row, TOKEN_PROBS_COLUMN: targets})
    return with_probs


@pytest.mark.parametrize("family", CASES)
def test_the_loss_is_the_divergence_from_the_teacher(family):
    task, rows = CASES[family]
    model = tiny.model(family)
    long = task.replace(system="be good") if task.chat else task.replace(instruction="be good")
    model.add_task("long", long)
    model.add_task("bare", task)
    teacher, student = (
        [plain_log_probs(model, example) for example in model.collate(rows, name).examples]
        for name in ("long", "bare")
    )
    found = model.token_log_probs(model.collate(rows, "long"))
    torch.testing.assert_close(found, teacher, atol=1e-4, rtol=0)

    # With all tokens but one listed, the divergence is exact. A plain row shares the batch.
    soft_rows = with_targets(rows, teacher, teacher[0].shape[1] - 1)
    *losses, plain_loss = model(model.collate([*soft_rows, rows[0]], "bare")).losses
    expected = [(p.exp() * (p - q)).sum(1).mean() for p, q in zip(teacher, student, strict=True)]
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(plain_loss, model(model.collate(rows[:1], "bare")).loss)


@pytest.mark.parametrize("max_kept_logits", [0, 2**27])
def test_unlisted_tokens_count_as_one_in_the_loss_and_its_gradient(max_kept_logits, monkeypatch):
    monkeypatch.setattr(token_distributions, "MAX_KEPT_LOGITS", max_kept_logits)
    model = tiny.model("gpt2")
    model.add_task("long", tiny.ECHO.replace(instruction="be good"))
    model.add_task("short", tiny.ECHO, sp.PromptTuning(2))
    rows = TEXT_ROWS[:1]
    [teacher] = model.token_log_probs(model.collate(rows, "long"))
    batch = model.collate(with_targets(rows, [teacher], 5), "short")

    [example] = batch.examples
    token_ids = torch.tensor(example.tokens[2:] + example.answers[0][:-1])
    embeddings = [model.encoder("short")().embeddings, model.backbone.transformer.wte(token_ids)]
    logits = model.backbone(inputs_embeds=torch.cat(embeddings)[None]).logits[0, -len(teacher) :]
    p, listed = teacher.exp().topk(5)
    q = logits.softmax(1).gather(1, listed)
    p, q = (torch.cat([probs, 1 - probs.sum(1, keepdim=True)], 1) for probs in (p, q))
    expected, found = (p * (p / q).log()).sum(1).mean(), model(batch).loss

    torch.testing.assert_close(found, expected)
    parameters = list(model.encoder("short").parameters())
    torch.testing.assert_close(*(torch.autograd.grad(x, parameters) for x in (found, expected)))


def test_labels_have_no_distribution_of_tokens_and_targets_must_fit():
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD)
    model.add_task("echo", tiny.ECHO)
    with pytest.raises(sp.SoftpromptError, match="use predict_proba"):
        model.token_log_probs(model.collate(tiny.moods(2), "mood"))
    log_probs = model.token_log_probs(model.collate(TEXT_ROWS[:1], "echo"))
    with pytest.raises(sp.SoftpromptError, match="the student reads it"):
        model.collate(with_targets(TEXT_ROWS[1:2], log_probs, 3), "echo")
