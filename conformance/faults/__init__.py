"""Measures the suite: faults that it must catch, and correct variants that it must pass.

The entries are data, in `catalogue/*.toml` and `variants.toml`. `conformance.subjects.planting` makes a
subject of an entry, and `hunt` runs the ordinary cases on it. See docs/internals/faults.md.
"""
