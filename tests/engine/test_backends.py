"""What is asked of torch on a GPU, as far as that shows without one."""

import torch

from softprompt import engine
from softprompt.engine import attention_kernels

CUDA = torch.device("cuda")


def settings():
    return torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.cudnn_sdp_enabled()


def test_determinism_lasts_until_the_last_of_two_overlapping_runs_ends():
    first, second = engine.deterministic(CUDA), engine.deterministic(CUDA)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert settings() == (True, False)
    assert settings() == (False, True)
    with engine.deterministic(torch.device("cpu")):
        assert settings() == (False, True)


def test_on_cuda_attention_gets_neither_cudnn_nor_grouped_keys(monkeypatch):
    class OnCuda(torch.Tensor):
        is_cpu = False
        device = CUDA

    sdpa = torch.nn.functional.scaled_dot_product_attention
    calls = []

    def watched(*tensors, **options):
        calls.append((options["enable_gqa"], torch.backends.cuda.cudnn_sdp_enabled()))
        return sdpa(*tensors, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    key, value = torch.randn(2, 3, 2, 5, 8)
    for num_queries, mask_heads in [(4, 1), (1, 1), (1, 6)]:
        query = torch.randn(3, 6, num_queries, 8)
        mask = torch.randn(3, mask_heads, num_queries, 5)
        output = attention_kernels.sdpa(query.as_subclass(OnCuda), key, value, mask, None)
        expected = sdpa(query, key, value, mask, enable_gqa=True)
        torch.testing.assert_close(output.as_subclass(torch.Tensor), expected)
    assert calls == [(False, False)] * 3
    assert torch.backends.cuda.cudnn_sdp_enabled()
