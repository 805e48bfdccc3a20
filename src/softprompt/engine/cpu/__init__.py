"""Kernels that are faster than torch's defaults on a CPU."""
