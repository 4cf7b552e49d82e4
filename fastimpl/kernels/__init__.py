"""CUDA sources, each beside the launcher of the same stem."""
