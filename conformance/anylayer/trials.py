"""The short programs that both sides run, as data."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_unflatten

from conformance.anylayer.isolation import separate_copy
from conformance.anylayer.sides import Side

Key = tuple[str, int]  # a tensor's name, and its microbatch


def is_real(tensor: Tensor) -> bool:
    """Whether it is a floating-point tensor that torch can do arithmetic on."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def is_part_of(name: str, whole: str) -> bool:
    return name == whole or name.startswith((f"{whole}[", f"{whole}."))


def _require_dense(name: str, tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else "oneDNN" if tensor.is_mkldnn else "sparse"
        raise TypeError(
            f"{name} is a {kind} tensor ({tensor.layout}), and check "
            "takes only dense ones. Pass its values as a dense tensor, and convert them inside both functions"
        )
    if tensor.is_meta:
        raise TypeError(f"{name} is on the meta device, and has no values to check")


@dataclass
class Arguments:
    """The caller's arguments, with each tensor under a name. A tensor that is passed twice has one."""

    spec: TreeSpec
    leaves: list[Any]
    names: list[str | None]
    tensors: dict[str, Tensor]

    @staticmethod
    def of(inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        pairs, spec = tree_flatten_with_path((inputs, kwargs))
        first: dict[int, str] = {}
        tensors = {}
        for path, leaf in pairs:
            if isinstance(leaf, Tensor):
                name = first.setdefault(id(leaf), "inputs" + keystr(path[1:]))
                _require_dense(name, leaf)
                tensors[name] = leaf
        return Arguments(
            spec, [leaf for _, leaf in pairs], [first.get(id(leaf)) for _, leaf in pairs], tensors
        )

    def bind(self, tensors: dict[str, Tensor]) -> Any:
        leaves = [tensors[name] if name else leaf for name, leaf in zip(self.names, self.leaves, strict=True)]
        return tree_unflatten(leaves, self.spec)


@dataclass
class Trial:
    """Every microbatch's forward, then every backward. All but the first replace some of its inputs."""

    title: str
    arguments: Arguments
    microbatches: list[dict[str, Tensor]]
    differentiable: frozenset[str]
    offsets: dict[str, Tensor] = field(default_factory=dict)  # added to parameters
    frozen: str = ""
    no_grad: bool = False
    strided: bool = False  # the last microbatch's grad_output is stored transposed
    dirty: bool = False
    seed: int = 0
    overwrites: tuple[str, ...] = ()  # what the subject may overwrite
    keeps_ties: bool = False  # equal values were made so on purpose, and noise must not part them
    # The reference's own run settles these two for every later run.
    grad_outputs: dict[Key, Tensor] = field(default_factory=dict)
    in_place: set[Key] = field(default_factory=set)

    @staticmethod
    def as_given(arguments: Arguments, overwrites: tuple[str, ...], seed: int) -> "Trial":
        wanted = frozenset(name for name, tensor in arguments.tensors.items() if tensor.requires_grad)
        title = "on the inputs as given"
        return Trial(title, arguments, [arguments.tensors], wanted, seed=seed, overwrites=overwrites)

    def but(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, **changes)

    def anew(self, **changes: Any) -> "Trial":
        """As `but`, for a trial that the reference has yet to lead."""
        return self.but(grad_outputs={}, in_place=set(), **changes)

    def may_overwrite(self, name: str) -> bool:
        return any(is_part_of(name, whole) for whole in self.overwrites)

    def has_empty_input(self) -> bool:
        return any(not tensor.numel() for tensor in self.microbatches[0].values())

    def grad_output(self, output: Tensor, microbatch: int) -> Tensor:
        """Random, and never 1: `sum().backward()` leaves half of a normalisation's formula untested."""
        generator = torch.Generator().manual_seed(hash((self.seed, len(self.grad_outputs))))
        values = torch.randn(output.shape, generator=generator, device="cpu", dtype=torch.float64) + 0.25
        if output.numel() == 1:
            values = 1.25 + values.abs()
        for tensor in (*self.microbatches[0].values(), output):
            if is_real(tensor):
                values = values.to(tensor.dtype)
        values = values.to(output.device, output.dtype)
        if self.strided and microbatch and values.dim() > 1:
            return values.transpose(0, -1).contiguous().transpose(0, -1)
        return values


def varied(tensor: Tensor, turn: int) -> Tensor:
    """Other values of the same kind: rolled by `turn` rows, and a little smaller, so that they round anew."""
    dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), None)
    values = tensor.detach() if dim is None else tensor.detach().roll(turn, dim)
    values = values * (0.6 + 0.35 * (turn * 0.382 % 1))
    return values if 0 in tensor.stride() else separate_copy(tensor).copy_(values)


def _is_constant(tensor: Tensor) -> bool:
    return is_real(tensor) and tensor.numel() > 1 and bool((tensor == tensor.flatten()[0]).all())


def _offset(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Multiples of 1/64 below 1/2, which are added exactly both to a gamma of 1 and to a zero-centred one."""
    return torch.randint(32, tensor.shape, generator=generator, device="cpu").to(tensor.device) / 64


def accumulating(first: Trial, sides: tuple[Side, Side], turn: int, given: bool) -> Trial:
    """Two microbatches that share all but the first input, with constant parameters made random.

    `given` says that the caller asked for the gradients. Other inputs may be masks, and stay as they are.
    """
    inputs = dict(first.microbatches[0])
    floats = [name for name, tensor in inputs.items() if is_real(tensor)]
    trained = [name for name in floats if given and name in first.differentiable]
    activation = next(iter(trained or floats), None)
    generator = torch.Generator().manual_seed(hash((first.seed, turn, 1)))
    for name in trained:
        if name != activation and _is_constant(inputs[name]):
            inputs[name] = (inputs[name].detach() + _offset(inputs[name], generator)).to(inputs[name].dtype)
    ours, theirs = (side.shared_state() for side in sides)
    offsets = {
        name: _offset(tensor, generator)
        for name, tensor in ours.items()
        if isinstance(tensor, nn.Parameter) and _is_constant(tensor) and _is_constant(theirs[name])
    }
    second = {}
    if activation:
        second[activation] = varied(inputs[activation], 2 * turn + 1)
        if turn:
            inputs[activation] = varied(inputs[activation], 2 * turn)
    title = "over two microbatches" + (", with constant parameters made random" if offsets else "")
    return first.anew(
        title=title,
        microbatches=[inputs, second],
        offsets=offsets,
        strided=True,
        dirty=True,
        seed=hash((first.seed, turn)),
    )
