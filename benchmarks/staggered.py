"""Time generation for requests that come together, and for the same ones arriving one a step.

    python benchmarks/staggered.py --model openai-community/gpt2

Staggered rows also pay for further prefill passes, and for the steps in which the batch fills and
drains. So this reports the whole time, and also the time of a step once every row is running.
"""

import argparse
import statistics
import time

import softprompt as sp
from softprompt import inference
from softprompt.tasks import TruncationStats

SENTENCE = "the river had risen in the night and the road to the village was closed to all carts"


def time_run(model, requests, staggered):
    """Return the seconds in all, and the median seconds of a step with a full batch."""
    scheduler = inference.Scheduler(model.runner, online=True)
    arrivals = [[request] for request in requests] if staggered else [requests]
    began = time.perf_counter()
    for arrival in arrivals:
        scheduler.add(inference.Submission(arrival))
        scheduler.step()
    full_steps = []
    num_finished = 0
    while scheduler.busy:
        step_began = time.perf_counter()
        num_finished += len(scheduler.step())
        if num_finished == 0:
            full_steps.append(time.perf_counter() - step_began)
    return time.perf_counter() - began, statistics.median(full_steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.new_tokens < arguments.requests + 8:
        parser.error("--new-tokens must exceed --requests by eight, or the batch is never full")

    model = sp.PromptModel.from_pretrained(arguments.model)
    model.add_task("continue", sp.Task("{text}"), sp.PrefixTuning(20))
    model.requires_grad_(False)
    words = SENTENCE.split()
    rows = [f"{n}. " + " ".join(words[: 6 + n % 12]) for n in range(arguments.requests)]
    options = {"min_new_tokens": arguments.new_tokens, "max_new_tokens": arguments.new_tokens}
    bound_tasks = [model.bound_task("continue")] * len(rows)
    requests = inference.text_requests(rows, bound_tasks, TruncationStats(), options)
    model.generate(rows, max_new_tokens=4)  # Warm up.

    runs = {False: [], True: []}
    for _ in range(arguments.repeats):
        for staggered, times in runs.items():
            times.append(time_run(model, requests, staggered))
    together, staggered = min(runs[False]), min(runs[True])
    print(f"{'':22}{'together':>10}{'staggered':>11}{'ratio':>7}")
    names = ["all rows, seconds", "a full step, seconds"]
    for name, first, second in zip(names, together, staggered, strict=True):
        print(f"{name:22}{first:10.3f}{second:11.3f}{second / first:7.2f}")


if __name__ == "__main__":
    main()
