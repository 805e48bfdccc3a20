"""Run models that can't be packed, through transformers' own padded forward pass."""
