"""Choices that only a machine with a GPU, or a second process, would otherwise show."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from runs import fit, fresh

import softprompt as sp
from softprompt.training import distributed, setup
from softprompt.training.distributed import Processes


@pytest.mark.parametrize(
    ("device", "variable", "on_cpu"),
    [(None, "false", False), ("cuda:1", "false", False), ("cpu", "false", True), (None, "1", True)],
)
def test_processes_join_on_the_cpu_when_asked_to(device, variable, on_cpu, monkeypatch):
    def partial_state(cpu, timeout):
        return SimpleNamespace(process_index=0, num_processes=2, device="cpu" if cpu else "cuda")

    monkeypatch.setattr(distributed, "PartialState", partial_state)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("ACCELERATE_USE_CPU", variable)
    assert (distributed.join_processes(device).device == "cpu") == on_cpu


def test_a_model_on_the_cpu_stays_there_and_one_run_uses_the_processes():
    model, processes = fresh(), Processes(0, 2, torch.device("meta"))
    with setup.training_mode(model, ["mood"], processes):
        assert model.device.type == "cpu"
        with pytest.raises(sp.SoftpromptError, match="Another thread"):
            setup.training_mode(model, ["echo"], processes).__enter__()


def test_only_contiguous_tensors_are_exchanged(monkeypatch):
    def double(tensor):
        assert tensor.is_contiguous()
        tensor *= 2

    monkeypatch.setattr(distributed.dist, "all_reduce", double)
    transposed = torch.arange(6.0).view(2, 3).T
    distributed.all_reduce_sum(Processes(0, 2, torch.device("cpu")), [transposed])
    assert transposed.tolist() == [[0, 6], [2, 8], [4, 10]]


def test_processes_with_different_data_are_refused(monkeypatch):
    def with_other_data(processes, config):
        settings = config.settings | {"the training data of 'mood'": "other"}
        return [config, replace(config, settings=settings)]

    two = Processes(0, 2, torch.device("cpu"))
    monkeypatch.setattr("softprompt.training.trainer.join_processes", lambda *_: two)
    monkeypatch.setattr(distributed.dist, "broadcast_object_list", lambda objects: None)
    monkeypatch.setattr(setup, "all_gather", with_other_data)
    with pytest.raises(sp.SoftpromptError, match=r"Process 1 differs .* the training data"):
        fit(fresh())
