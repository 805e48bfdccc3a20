"""Which processes have their malloc tuned."""

from unittest.mock import Mock

import pytest

from softprompt.engine.cpu import allocator


@pytest.mark.parametrize(
    ("libc_name", "environment", "is_tuned"),
    [
        ("glibc", {}, True),
        ("glibc", {"MALLOC_TRIM_THRESHOLD_": "131072"}, False),
        ("glibc", {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=4096"}, False),
        ("musl", {}, False),
    ],
)
def test_only_an_untuned_glibc_is_tuned(libc_name, environment, is_tuned, monkeypatch):
    libc = Mock()
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda name: libc)
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: (libc_name, "1"))
    monkeypatch.setattr(allocator.os, "environ", environment)
    allocator.keep_freed_memory.__wrapped__()
    assert libc.mallopt.called == is_tuned


def test_a_large_array_is_not_kept_in_the_heap(monkeypatch):
    settings = {}
    libc = Mock(mallopt=settings.__setitem__)
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda name: libc)
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "1"))
    monkeypatch.setattr(allocator.os, "environ", {})
    allocator.keep_freed_memory.__wrapped__()
    assert settings[allocator._M_MMAP_THRESHOLD] <= 32 * 2**20
