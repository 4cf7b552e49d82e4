"""Reads the gradients that enter and leave one call's part of the autograd graph, and changes none.

Gradients are read on the graph's own edges. A node in front of an input or a parameter would change the
order in which autograd adds up that tensor's gradients, and with it their bits.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from conformance.anylayer.isolation import graph_below

Exit = Callable[[dict[str, list[Tensor | None]]], None]


class _Entrance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, see: Callable[[Tensor], None]) -> Tensor:
        ctx.see = see
        ctx.set_materialize_grads(False)
        return output.detach()  # not a view, so the caller may still change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is not None:
            ctx.see(grad)
        return grad, None


def tap_output(output: Tensor, see: Callable[[Tensor], None]) -> Tensor:
    """An alias of `output`. `see` gets its gradient from outside, as the layer's backward begins."""
    return _Entrance.apply(output, see)


def edges_of(tensors: dict[str, Tensor]) -> dict[tuple[Any, int], str]:
    """Where each tensor's gradient goes. Taken before the call, which might change a tensor in place."""
    edges = {name: get_gradient_edge(tensor) for name, tensor in tensors.items()}
    return {(edge.node, edge.output_nr): name for name, edge in edges.items()}


def reaches(output: Tensor, edges: dict[tuple[Any, int], str]) -> bool:
    """Whether a backward from `output` would come to one of `edges`."""
    if not output.requires_grad:
        return False
    steps = (edge for node in graph_below([output]) for edge in node.next_functions)
    return get_gradient_edge(output)[:2] in edges or any(edge in edges for edge in steps)


def tap_exits(outputs: list[Tensor], edges: dict[tuple[Any, int], str], cached_casts: bool, see: Exit) -> int:
    """Hooks each node below `outputs` that hands a gradient to one of `edges`, and returns their number.

    `torch.autocast` shares one cast of a weight among all of its uses. With `cached_casts`, a gradient is
    read before it enters such a cast.
    """
    todo = list({output.grad_fn: None for output in outputs if output.grad_fn is not None})
    seen, count = set(todo), 0
    while todo:
        node = todo.pop()
        exits = {}
        for position, edge in enumerate(node.next_functions):
            following = edge[0]
            if following is None:
                continue
            if cached_casts and edge not in edges and following.name() == "ToCopyBackward0":
                edge = following.next_functions[0]
            if edge in edges:
                exits[position] = edges[edge]
            elif following not in seen:
                seen.add(following)
                todo.append(following)
        if exits:
            node.register_hook(partial(_leave, exits, see))
            count += 1
    return count


def _leave(exits: dict[int, str], see: Exit, grads: tuple[Tensor | None, ...], _incoming: object) -> None:
    named: dict[str, list[Tensor | None]] = {}
    for position, name in exits.items():
        named.setdefault(name, []).append(grads[position])
    see(named)


def tap_nested(parameters: dict[str, Tensor], see: Exit) -> ExitStack:
    """Until it is closed, `see` gets what a backward inside the running one gives to `parameters`.

    A reentrant checkpoint starts such a backward, on a graph that forward never showed.
    """
    running = backward_id()

    def arrive(name: str, grad: Tensor | None) -> None:
        if backward_id() != running:
            see({name: [grad]})

    with ExitStack() as hooks:
        for name, parameter in parameters.items():
            if parameter.requires_grad and parameter.is_leaf:
                hooks.enter_context(parameter.register_hook(partial(arrive, name)))
        return hooks.pop_all()


def backward_id() -> int:
    """Which backward pass is running, or -1."""
    return torch._C._current_graph_task_id()


def wants_all() -> bool:
    """False in `torch.autograd.grad` and `backward(inputs=...)`, which ask for some gradients only."""
    return torch.autograd._is_checkpoint_valid()


def graph_is_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def checkpoint_pass() -> str:
    """Inside torch's non-reentrant checkpoint, "first" or "replay"; elsewhere ""."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    name = getattr(hooks[0], "__qualname__", "") if hooks else ""
    return "first" if "_checkpoint_hook" in name else "replay" if "_recomputation_hook" in name else ""
