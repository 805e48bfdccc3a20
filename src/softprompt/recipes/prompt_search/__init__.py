"""LM-BFF's search for a template and label words (Gao, Fisch and Chen, 2021).

`templates` and `label_words` propose tasks, `screening` keeps the most promising, `candidates`
trains and ranks those, and `lm_bff` runs the steps one after another.
"""
