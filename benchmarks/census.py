"""Which of transformers' language models run packed, which run padded, and which are refused.

A tiny random model of each type is wrapped, and then checked against its own forward pass on one
unpadded row at a time. The check shares no code with the probe, and its rows are much longer.
It exits with 1 if a model is accepted and wrong.
"""

import argparse
import json
import multiprocessing
import random
import resource
import string
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
import transformers
from census_models import SPECIAL_IDS, auto_class_of, build_model, build_tokenizer, model_types

import softprompt as sp
from softprompt.errors import first_line

ROW_LENGTHS = (3, 21, 70)
PROMPT_WORDS = "X Y Z"
"""A learned prompt starts as these words, so that plain transformers can be given their ids."""
NEW_TOKENS = 4
TOLERANCE = 1e-3
"""How far a loss, which is a mean log-probability, may be from the plain one."""


class Mismatch(Exception):
    """An accepted model's result isn't that of plain transformers."""


class Reference:
    """Plain transformers, on one row and for one token at a time, with no cache or padding."""

    def __init__(self, model_type):
        # Only eager attention is complete: SDPA leaves out Gemma's cap on scores.
        self.model = build_model(model_type, attn_implementation="eager")
        self.is_seq2seq = self.model.config.is_encoder_decoder
        self.is_masked = auto_class_of(model_type) is transformers.AutoModelForMaskedLM
        has_encoder = self.is_masked or self.is_seq2seq
        self.tokenizer = build_tokenizer("<s> $A </s>" if has_encoder else "<s> $A")
        self.prompt_ids = self.tokenizer.convert_tokens_to_ids(PROMPT_WORDS.split())
        self.blank_per_layer_embeddings(self.model)

    def blank_per_layer_embeddings(self, model):
        """On Gemma 3n and 4, a learned token has the padding token's per-layer embeddings."""
        for name, weight in model.named_parameters():
            if name.endswith("embed_tokens_per_layer.weight"):
                weight.data[self.prompt_ids] = weight.data[SPECIAL_IDS["pad_token_id"]].clone()

    @torch.no_grad()
    def log_probs(self, tokens, decoder_start_ids=(0,), mask_index=0, written=()):
        """`[vocabulary]` for the token that follows the `written` part of the answer."""
        ids = [self.prompt_ids[-1 - token] if token < 0 else token for token in tokens]
        inputs = {"input_ids": ids}
        if self.is_seq2seq:
            inputs["decoder_input_ids"] = [*decoder_start_ids, *written]
        else:
            ids += written
        output = self.model(**{name: torch.tensor([row]) for name, row in inputs.items()})
        return output.logits[0, mask_index if self.is_masked else -1].log_softmax(-1)

    def next_token(self, example, written):
        return self.log_probs(
            example.tokens, example.decoder_start_ids, example.mask_index, written
        )

    def loss(self, example):
        [answer] = example.answers
        total = sum(self.next_token(example, answer[:i])[token] for i, token in enumerate(answer))
        return -total.item() / len(answer)

    def generate(self, example):
        written = []
        for _ in range(1 if self.is_masked else NEW_TOKENS):
            written.append(self.next_token(example, written).argmax().item())
            if written[-1] == SPECIAL_IDS["eos_token_id"]:
                break
        return self.tokenizer.decode(written, skip_special_tokens=True)


def examine(model_type):
    """One type's entry: its `outcome`, a `reason`, and whether it takes a `prefix`."""
    try:
        reference = Reference(model_type)
        for length in ROW_LENGTHS:
            if not reference.log_probs(range(5, 8 + length)).isfinite().all():
                raise ValueError("its logits aren't finite")
        backbone = build_model(model_type)
    except Exception as error:
        return {"outcome": "not built", "reason": describe(error)}
    reference.blank_per_layer_embeddings(backbone)

    try:
        model = sp.PromptModel(backbone, reference.tokenizer)
    except sp.SoftpromptError as error:
        return {"outcome": "refused", "reason": str(error)}
    if model.runner.head.gradient_error is not None:
        return {"outcome": "refused", "reason": model.runner.head.gradient_error}
    runner, _, reason = model.runner.description.partition(", ")
    takes_prefix = bool(model.runner.sites)
    check(model, reference, takes_prefix)
    return {"outcome": runner, "reason": reason, "prefix": takes_prefix}


def check(model, reference, takes_prefix):
    """Raise unless a batch that mixes the methods has the plain losses and greedy answers."""
    task = sp.Task("q {text} a")
    model.add_task("hard", task)
    model.add_task(
        "prompt", task, sp.PromptTuning(len(reference.prompt_ids), init=sp.init.text(PROMPT_WORDS))
    )
    if takes_prefix:
        model.add_task("prefix", task, sp.PrefixTuning(3))
    generator = random.Random(0)
    texts = [" ".join(generator.choices(string.ascii_lowercase, k=n)) for n in ROW_LENGTHS]
    target = "b" if reference.is_masked else "b c"
    rows = [{"text": text, "target": target} for _ in model.tasks for text in texts]
    names = [name for name in model.tasks for _ in texts]

    batch = model.collate(rows, names)
    output = model(batch)
    answers = model.generate(rows, names, max_new_tokens=NEW_TOKENS)
    for index, (row, name, example) in enumerate(zip(rows, names, batch.examples, strict=True)):
        if name == "prefix":
            # Plain transformers can't be given a prefix, so the row is compared with itself alone.
            expected_loss = model(model.collate([row], name)).loss.item()
            [expected_answer] = model.generate([row], name, max_new_tokens=NEW_TOKENS)
        else:
            expected_loss = reference.loss(example)
            expected_answer = reference.generate(example)
        loss = output.losses[index].item()
        subject = f"{name}, {len(example.tokens)} tokens"
        if not abs(loss - expected_loss) <= TOLERANCE:
            raise Mismatch(f"{subject}: the loss is {loss:.4f}, not {expected_loss:.4f}")
        if answers[index].split() != expected_answer.split():
            raise Mismatch(f"{subject}: wrote {answers[index]!r}, not {expected_answer!r}")

    output.loss.backward()
    for name, parameter in model.prompts.named_parameters():
        if parameter.grad is None or not parameter.grad.isfinite().all():
            raise Mismatch(f"{name} has no finite gradient")


def examine_within_limit(model_type, seconds):
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    try:
        return examine(model_type)
    except Exception as error:
        return {
            "outcome": "wrong" if isinstance(error, Mismatch) else "failed",
            "reason": describe(error),
        }


def examine_in_process(model_type, seconds):
    """Each type has a process of its own, which is killed when its time is up."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(examine_within_limit, model_type, seconds).result()
        except BrokenProcessPool:
            return {"outcome": "failed", "reason": f"it crashed, or took over {seconds} seconds"}


def describe(error):
    return f"{type(error).__name__}: {first_line(error)}"


def print_summary(entries):
    counts = Counter(entry["outcome"] for entry in entries.values())
    num_built = len(entries) - counts["not built"]
    num_accepted = counts["packed"] + counts["padded"]
    print(f"\ntransformers {transformers.__version__}: {num_built} of {len(entries)} types run")
    for outcome in ("packed", "padded", "refused", "failed", "wrong"):
        with_prefix = sum(
            e.get("prefix", False) for e in entries.values() if e["outcome"] == outcome
        )
        print(f"{outcome:8} {counts[outcome]:4}, of which {with_prefix} take a prefix")
    print(f"accepted {num_accepted / max(num_built, 1):.1%}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types, such as llama (default: all)")
    parser.add_argument("--seconds", type=int, default=60, help="processor time for each type")
    parser.add_argument("--output", type=Path, help="a JSON file for every type's entry")
    arguments = parser.parse_args(argv)
    unknown = sorted(set(arguments.types) - set(model_types()))
    if unknown:
        parser.error(f"transformers has no language model of type {', '.join(unknown)}")

    torch.set_num_threads(1)  # Threads don't survive a fork.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    examine("llama")  # So that what every type imports is imported once, before the forks.
    entries = {}
    for model_type in arguments.types or model_types():
        entry = entries[model_type] = examine_in_process(model_type, arguments.seconds)
        prefix = "prefix" if entry.get("prefix") else ""
        print(f"{model_type:28} {entry['outcome']:9} {prefix:6} {entry['reason']}", flush=True)
    print_summary(entries)
    if arguments.output:
        arguments.output.write_text(json.dumps(entries, indent=1))
    return int(any(entry["outcome"] in ("wrong", "failed") for entry in entries.values()))


if __name__ == "__main__":
    sys.exit(main())
