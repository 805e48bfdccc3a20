"""Drive a running batch of generation as the scheduler does."""

import torch

from softprompt import engine
from softprompt.engine.decoding import new_decode_batch


@torch.no_grad()
def generate(model, requests, steps_between_arrivals=0):
    """Each request's new tokens. They join one batch together, or one after another."""
    groups = [engine.SequenceGroup(request) for request in requests]
    arrivals = [[group] for group in groups] if steps_between_arrivals else [groups]
    batch = new_decode_batch(model.runner)
    running = []

    def step():
        if not all(group.finished for group in running):
            engine.choose_next_tokens(*batch.decode())
            batch.update()

    for joining in arrivals:
        widths = torch.tensor([group.num_beams for group in joining])
        engine.choose_next_tokens(joining, batch.prefill(joining).repeat_interleave(widths, 0))
        batch.update()
        running += joining
        for _ in range(steps_between_arrivals):
            step()
    while not all(group.finished for group in groups):
        step()
    return [group.output_ids for group in groups]
