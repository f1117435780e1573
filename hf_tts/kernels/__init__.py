"""Triton kernels and their PyTorch implementations. Only the `_triton` modules import Triton."""
