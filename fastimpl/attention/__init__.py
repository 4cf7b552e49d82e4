"""Attention and rotary embeddings. Start with `dot_product.py`."""
