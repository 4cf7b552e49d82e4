"""What one live call of a layer was given and what it gave, as plain data and tensors."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from conformance.debug.layer_spec import LayerSpec

Phase = Literal["forward", "backward", "backward_dw"]


@dataclass
class Handoff:
    """The attributes of one fused weight, as its layer found them."""

    overwrite: bool  # overwrite_main_grad
    has_flag: bool
    zero_out_wgrad: bool


@dataclass
class Breach:
    """A state that the contract rules out."""

    clause: str
    tensor: str
    expected: str
    observed: str


@dataclass
class Context:
    layer: str  # its name in the model
    source: str  # its class; only ever shown
    spec: LayerSpec
    phase: Phase
    step: int
    dtype: Literal["bf16", "fp16", "fp32"]  # the activation dtype
    splits: list[int]  # the rows of each expert; a dense layer has one
    device: str = "cpu"
    autocast: bool = False
    tf32: bool = False
    is_first_microbatch: bool | None = None
    trainable: list[str] = field(default_factory=list)  # "input" and parameters
    handoffs: dict[str, Handoff] = field(default_factory=dict)
    breaches: list[Breach] = field(default_factory=list)


@dataclass
class Observation:
    """Tensors have the layer's own dtypes. Their names are those that findings use.

    `given` holds "input", "grad_output", "grad_ln_out" and the parameters. `found` holds "output",
    "ln_out", "input.grad", and "NAME.grad" or "NAME.main_grad". `before` holds what a tensor of `found` was
    before the call added to it; without that, the tensor is this call's part alone.
    """

    context: Context
    given: dict[str, Tensor]
    found: dict[str, Tensor] = field(default_factory=dict)
    before: dict[str, Tensor] = field(default_factory=dict)
