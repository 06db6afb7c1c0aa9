"""Transition kernels, one algorithm a file."""
