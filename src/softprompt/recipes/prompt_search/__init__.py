"""LM-BFF's search for a template and label words (Gao, Fisch and Chen, 2021).

`templates` and `label_words` propose tasks, `candidates` trains and ranks them, and `lm_bff` runs
those steps in the paper's order.
"""
