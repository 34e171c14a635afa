"""Compiled per-cell functions, for the CPU and for CUDA."""
