"""Where weight gradients go: the checks and the launches that the 16-bit, fp32 and FP8 kernels share."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastimpl.kernels.gemm import split_k
from fastimpl.kernels.gemm.plan import Again, Multiply
from fastimpl.kernels.gemm.problem import (
    TYPES,
    Destination,
    Matrices,
    Outer,
    Store,
    check_count,
    pack_store,
    store_word,
    strided_destination,
)
from fastimpl.kernels.groups import Splits, Tables, extent

Outputs = Tensor | Sequence[Tensor | None]
Modes = Store | Sequence[Store]
Words = tuple[int, ...]


def launch(
    outer: Outer,
    out: Outputs,
    mode: Modes,
    splits: Splits | None,
    tables: Tables,
    multiply: Multiply,
    checked: bool = False,
) -> Again | None:
    """For a dense call, returns a function that repeats it on another dy, x and `out` of the same form."""
    count = 1 if splits is None else splits.count
    if not isinstance(mode, Store):
        check_count("mode", len(mode), count)
    if not isinstance(out, Tensor):
        check_count("out", len(out), count)
        destinations = _listed(
            outer, out, [mode] * count if isinstance(mode, Store) else mode, tables, checked
        )
    elif splits is None:
        return _launch_dense(outer, out, mode if isinstance(mode, Store) else mode[0], tables, multiply)
    else:
        destinations = _stacked(outer, out, mode, count, tables)
    for destination in destinations:
        multiply(outer.cut_k(tables.splits(splits, outer.k), count, destination, tables))
    return None


def _launch_dense(outer: Outer, out: Tensor, mode: Store, tables: Tables, multiply: Multiply) -> Again | None:
    m, n, k = outer.m, outer.n, outer.k
    word = store_word(out, mode, (1, m, n) if out.dim() == 3 else (m, n), tables.device)
    if mode is Store.SKIP:
        return None
    rows = split_k.slice_rows(m, n, k)
    if rows < k:
        return split_k.launch(outer, rows, out, word, tables, multiply)
    return multiply(
        outer.cut_k(tables.splits(None, k), 1, strided_destination(out, (m, n), [word], tables), tables)
    ).again


def _stacked(outer: Outer, out: Tensor, mode: Modes, count: int, tables: Tables) -> list[Destination]:
    shape = (outer.m, outer.n) if count == 1 and out.dim() == 2 else (count, outer.m, outer.n)
    word = store_word(out, Store.SKIP, shape, tables.device)
    modes = [mode] if isinstance(mode, Store) else mode
    if not any(modes):
        return []
    step = out.stride(0) * out.element_size() if count > 1 else 0
    return [
        strided_destination(out, (outer.m, outer.n), [word | each for each in modes], tables, count, step)
    ]


def _listed(
    outer: Outer, out: Sequence[Tensor | None], modes: Sequence[Store], tables: Tables, checked: bool
) -> list[Destination]:
    """One destination, or more if tied experts share a tensor: they must take turns."""
    shape, device = (outer.m, outer.n), tables.device
    groups = tuple([group for group, tensor in enumerate(out) if tensor is not None and modes[group]])
    if not groups:
        return []
    written: Sequence[Any] = out if len(groups) == len(out) else [out[group] for group in groups]
    tables.buffers += written
    if checked:
        contiguous = {dtype: pack_store(outer.n, kind, Store.SKIP) for dtype, kind in TYPES.items()}
        forms = [contiguous[tensor.dtype] for tensor in written]
    else:
        forms = [store_word(tensor, Store.SKIP, shape, device) for tensor in written]
    addresses = tuple(map(Tensor.data_ptr, written))
    pointers, turns = _dealt(groups, addresses, tuple(forms), tuple(modes))
    table, alike = tables.values(pointers), None
    if forms.count(forms[0]) == len(forms):
        (low, high, lowest, bits), ld = extent(addresses), forms[0] >> 8
        aligned = (bits | ld * written[0].element_size()) % 16 == 0
        alike = Matrices(written[lowest], *shape, ld, high - low, aligned, table)
    return [Destination(table, tables.values(turn), alike) for turn in turns]


@functools.lru_cache(maxsize=1024)  # Buffers rarely move.
def _dealt(groups: Words, addresses: Words, forms: Words, modes: Words) -> tuple[Words, list[Words]]:
    """Every group's pointer, and the stores, dealt out in order so that no turn writes one address twice.

    `addresses` and `forms` are of the `groups` that are written.
    """
    pointers = [min(addresses)] * len(
        modes
    )  # A table's base is its smallest entry, and C's map begins there.
    turns: defaultdict[int, list[int]] = defaultdict(lambda: [0] * len(modes))
    writes: Counter[int] = Counter()
    for group, address, form in zip(groups, addresses, forms, strict=True):
        pointers[group] = address
        turns[writes[address]][group] = form | modes[group]
        writes[address] += 1
    return tuple(pointers), [tuple(turn) for turn in turns.values()]
