"""A thread gives up its pool of OpenMP threads, and can still compute."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from server import until

from softprompt.serve import openmp

THREADS = Path("/proc/self/task")


@pytest.mark.skipif(not THREADS.is_dir() or not openmp._gnu_pause_function(), reason="GNU's only")
def test_a_released_pool_ends_and_the_thread_keeps_its_settings():
    def compute_and_release():
        before = set(THREADS.iterdir())
        torch.set_num_threads(2)
        assert torch.ones(2**20).sum() == 2**20
        pool = set(THREADS.iterdir()) - before
        openmp.release_thread_pool()
        until(lambda: any(not thread.exists() for thread in pool))
        assert torch.get_num_threads() == 2
        assert torch.ones(2**20).sum() == 2**20

    num_threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as executor:
            executor.submit(compute_and_release).result()
    finally:
        torch.set_num_threads(num_threads)
