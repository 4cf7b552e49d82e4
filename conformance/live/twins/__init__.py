"""Judges a module that has no description against its user's twin, or against its own code in float64.

The method is that of `conformance.check`, on the tensors that the module really got and gave.
"""
