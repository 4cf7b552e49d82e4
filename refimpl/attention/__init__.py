"""Attention and rotary embeddings. Start with `formula.py`."""
