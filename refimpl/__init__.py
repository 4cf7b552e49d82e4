"""Fused training layers in pure PyTorch, written to be read and stepped through."""
