"""Tune the backbone's own weights, as a baseline for a prompt."""

from softprompt.training.full_tuning import save_backbone, tune_backbone

__all__ = ["save_backbone", "tune_backbone"]
