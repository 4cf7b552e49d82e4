"""Checks an implementation of fused training layers against the contract."""
