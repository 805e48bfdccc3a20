"""LM-BFF's SST-2 splits, with its manual prompt and with searched label words and templates.

The paper's own candidates go through the same search as ours, which tells a weak search from a
weak proposer. Each winner is scored untrained, and the manual prompt and ours again with a prefix.
"""

import re
import statistics
from collections import defaultdict

from shared import REVIEW, command, read

import softprompt as sp
from softprompt.recipes import generate_templates, search_label_words, shortlist
from softprompt.recipes.few_shot_splits import SEEDS
from softprompt.tasks.template import escape

PLACEHOLDERS = {
    "cls": "",
    "sep+": "",
    "mask": " {mask}",
    "sent_0": "{text}",
    "+sent_0": " {text}",
}


def convert_template(template):
    """Turn LM-BFF's `*cls**sent_0*_It_was*mask*.*sep+*` into `{text} It was {mask}.`"""
    parts = re.split(r"\*([^*]+)\*", template)  # Plain text, a placeholder, plain text, and so on.
    converted = ""
    for index, part in enumerate(parts):
        if index % 2:
            converted += PLACEHOLDERS[part]
        else:
            converted += escape(part.replace("_", " "))
    return converted.strip()


def read_published(folder, name, seed, count):
    """Return the paper's best candidates for one split, as it ranked them on validation rows."""
    rows = read(folder, "lmbff_sst2", name)
    return [row for row in rows if row["seed"] == seed and row["rank"] < count]


def main(
    folder,
    backbone="FacebookAI/roberta-base",
    generator="google-t5/t5-base",
    published=20,
    steps=40,
    rows=872,
    splits=5,
    dtype="float32",
):
    model = sp.PromptModel.from_pretrained(backbone, dtype)
    t5 = sp.PromptModel.from_pretrained(generator, dtype)
    test = read(folder, "sst2", "validation", rows)
    accuracies = defaultdict(list)

    def record(title, training):
        accuracy = 100 * model.evaluate(test, "review")["accuracy"]
        accuracies[title, training].append(accuracy)
        task = model.get_task("review")
        words = "/".join(synonyms[0] for synonyms in task.verbalizer.values())
        print(f"{accuracy:.1f} {title}, {training}: {task.template!r}, {words}", flush=True)

    for seed in SEEDS[:splits]:
        train = read(folder, f"lmbff_sst2/16-{seed}", "train")
        validation = read(folder, f"lmbff_sst2/16-{seed}", "validation")
        published_words = read_published(folder, "auto_label_mappings", seed, published)
        published_templates = read_published(folder, "auto_templates", seed, published)
        proposals = {
            "our words": search_label_words(model, REVIEW, train),
            "our templates": generate_templates(REVIEW, train, t5),
            "published words": [REVIEW.replace(labels=row["mapping"]) for row in published_words],
            "published templates": [
                REVIEW.replace(template=convert_template(row["template"]))
                for row in published_templates
            ],
        }
        winners = {"manual prompt": REVIEW}
        for title, tasks in proposals.items():
            # The manual prompt may be proposed too, and must not be scored as a searched one.
            searched = [task for task in tasks if task != REVIEW]
            [winners[title]] = shortlist(model, searched, train + validation, 1)

        for title, task in winners.items():
            model.add_task("review", task, replace=True)
            record(title, "untrained")
            if steps and not title.startswith("published"):
                model.add_task("review", task, sp.PrefixTuning(), replace=True)
                sp.Trainer(model, "review", steps, 8, progress=False).fit(train, validation)
                record(title, "with a prefix")

    for (title, training), values in accuracies.items():
        mean, deviation = statistics.fmean(values), statistics.pstdev(values)
        print(f"{title}, {training}: mean {mean:.1f}, standard deviation {deviation:.1f}")


if __name__ == "__main__":
    command(main)
