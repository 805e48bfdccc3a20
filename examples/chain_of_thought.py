"""GSM8K answered directly, with a chain of thought, and by a vote of several chains."""

from data import command, read

import softprompt as sp
from softprompt.recipes import chain_of_thought, final_number, reason


def main(
    folder, backbone="HuggingFaceTB/SmolLM2-360M-Instruct", rows=200, samples=5, dtype="float32"
):
    model = sp.PromptModel.from_pretrained(backbone, dtype)
    shots, test = read(folder, "gsm8k", "train", 4), read(folder, "gsm8k", "test", rows)
    brief = {"max_new_tokens": 8, "stop_strings": "\n"}
    direct = sp.Task("Q: {question}\nA:", target="answer", demonstrations=shots, generation=brief)
    model.add_task("direct", direct)
    model.add_task("zero-shot", chain_of_thought())
    model.add_task("few-shot", chain_of_thought(shots))
    for name, count in [("direct", 1), ("zero-shot", 1), ("few-shot", 1), ("few-shot", samples)]:
        pairs = zip(reason(model, test, name, count, seed=0), test, strict=True)
        right = sum(result.answer == final_number(str(row["answer"])) for result, row in pairs)
        print(f"{name}, {count} of each: {right / len(test):.1%}", flush=True)


if __name__ == "__main__":
    command(main)
