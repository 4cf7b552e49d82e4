"""Fused training layers on our own CUDA kernels."""
