"""Time, memory and arithmetic."""

import os
import statistics
import time
from itertools import accumulate

import torch
from torch.utils.flop_counter import FlopCounterMode

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would write into the tables.
PAUSE_SECONDS = 0.1
"""A library's threads spin for a while after its work, and would slow the next library's."""
LONG_CALL_SECONDS = 5


def seconds(work, device):
    wait = getattr(torch, device.type).synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def median_seconds(contenders, rounds):
    """Time functions in turn on the CPU, and return each one's median by its name.

    The first call is a warm-up, unless it takes so long that warming up can't matter.
    """
    times = {name: [] for name in contenders}
    for round_number in range(1 + rounds):
        for name, work in contenders.items():
            if len(times[name]) == rounds:
                continue
            time.sleep(PAUSE_SECONDS)
            elapsed = seconds(work, torch.device("cpu"))
            if round_number > 0 or elapsed > LONG_CALL_SECONDS:
                times[name].append(elapsed)
    return {name: statistics.median(found) for name, found in times.items()}


def peak_bytes(work, device):
    """The most that tensors take during the work, beyond what they took before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def operations(work):
    """Floating-point operations in linear layers. Attention is left out, as it may be padded."""
    with FlopCounterMode(display=False) as counter:
        work()
    counts = counter.get_flop_counts()["Global"]
    return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)


def best_rate(device, dtype):
    """Operations per second in a large product, by the faster of torch's libraries."""
    size = 2048 if device.type == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=dtype)
    products = [lambda: x @ x.T]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""))
    return 2 * size**3 / min(seconds(work, device) for work in products for _ in range(6))
