"""Judges a layer that is composed of others: child by child, the wiring between them, and the whole.

Worst-case bounds do not chain. So hooks note what each of the subject's children really got, and the
reference's children are given the same.
"""
