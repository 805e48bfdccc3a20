"""LM-BFF's search for a template and label words (Gao, Fisch and Chen, 2021)."""
