"""Sums answered directly, with a chain of thought, and by a vote of several chains.

Nothing is trained. The sums are made up here, and the folder is read only by `--problems gsm8k`.
"""

import random

from data import command, read

import softprompt as sp
from softprompt.recipes import chain_of_thought, final_number, reason

NUM_SHOTS = 4


def make_sums(count, terms, seed):
    """Make different sums of single digits, each with a rationale that adds one at a time."""
    if count > 9**terms:
        raise SystemExit(f"There are only {9**terms} sums of {terms} digits. Raise --terms.")
    rng = random.Random(seed)
    problems = {}
    while len(problems) < count:
        digits = [rng.randint(1, 9) for _ in range(terms)]
        total = digits[0]
        steps = []
        for digit in digits[1:]:
            steps.append(f"{total} + {digit} = {total + digit}.")
            total += digit
        question = f"What is {' + '.join(map(str, digits))}?"
        problems[question] = {"question": question, "rationale": " ".join(steps), "answer": total}
    return list(problems.values())


def answer_directly(shots):
    """Make a task that shows the same worked examples, but leaves out their rationales."""
    demonstrations = [
        {"question": shot["question"], "target": f"The answer is {shot['answer']}."}
        for shot in shots
    ]
    generation = {"max_new_tokens": 12, "stop_strings": "\n"}
    return sp.Task("Q: {question}\nA:", demonstrations=demonstrations, generation=generation)


def main(
    folder,
    backbone="HuggingFaceTB/SmolLM2-360M-Instruct",
    problems="sums",
    terms=5,
    rows=100,
    samples=10,
    seed=0,
    dtype="float32",
):
    if problems == "sums":
        sums = make_sums(NUM_SHOTS + rows, terms, seed)
        shots, test = sums[:NUM_SHOTS], sums[NUM_SHOTS:]
    else:
        shots = read(folder, problems, "train", NUM_SHOTS)
        test = read(folder, problems, "test", rows)
    right_answers = [final_number(str(row["answer"])) for row in test]

    model = sp.PromptModel.from_pretrained(backbone, dtype)
    model.add_task("direct", answer_directly(shots))
    model.add_task("zero-shot", chain_of_thought())
    model.add_task("few-shot", chain_of_thought(shots))

    def report(title, task, count=1):
        """Print how often the commonest of `count` answers is right."""
        results = reason(model, test, task, count, seed=seed)
        pairs = list(zip(results, right_answers, strict=True))
        if count > 1:
            right_chains = sum(result.votes.get(answer, 0) for result, answer in pairs)
            print(f"{'one sampled chain':20}{right_chains / count / len(test):7.1%}")
        right_rows = sum(result.answer == answer for result, answer in pairs)
        print(f"{title:20}{right_rows / len(test):7.1%}", flush=True)

    report("direct answer", "direct")
    report("zero-shot chain", "zero-shot")
    report("few-shot chain", "few-shot")
    report(f"vote of {samples} chains", "few-shot", samples)


if __name__ == "__main__":
    command(main)
