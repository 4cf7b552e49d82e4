"""Other libraries' layers that have a described layer's formula under another name.

The formula comes from this table, and never from what a module computes.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from conformance.layers.description import Layer
from conformance.layers.kinds.linear import Linear
from conformance.layers.kinds.norm import LayerNorm, RMSNorm
from conformance.live import hugging_face
from conformance.live.observation import UnsupportedLayer


@dataclass(frozen=True)
class Foreign:
    """How to see one such class as the described layer `kind`."""

    kind: type[Layer]
    roundings: tuple[str, ...] = ()  # as a subject would declare them

    def applies(self, module: Any) -> bool:
        return True

    def read(self, module: Any) -> Layer:
        raise NotImplementedError

    def oriented(self, name: str, tensor: Tensor) -> Tensor:
        """A parameter or its gradient, in the described layer's shape."""
        return tensor

    def operand(self, name: str, parameter: Tensor) -> Tensor:
        """What the described layer would hold in that parameter's place."""
        return self.oriented(name, parameter)

    def parallel_mode(self, module: Any) -> str | None:
        return None

    def passed(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """The parameters among a call's arguments after the input. Raises `UnsupportedLayer`."""
        return {}


class Conv1D(Foreign):
    """GPT-2's projection, whose weight is [in, out]."""

    def read(self, module: Any) -> Layer:
        width, out = module.weight.shape
        return Linear([width], out=out)

    def oriented(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.T if name == "weight" else tensor


@dataclass(frozen=True)
class WeightedNorm(Foreign):
    """It has a weight and no bias."""

    zero_centered_gamma: bool = False

    def applies(self, module: Any) -> bool:
        """Some may be built without a weight, or with one for each head."""
        return isinstance(weight := module._parameters.get("weight"), nn.Parameter) and weight.ndim == 1

    def read(self, module: Any) -> Layer:
        eps = float(module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps)
        if self.kind is LayerNorm:
            return LayerNorm(list(module.weight.shape), eps, self.zero_centered_gamma, bias=False)
        return RMSNorm(list(module.weight.shape), eps, self.zero_centered_gamma)


class BareLayerNorm(Foreign):
    def read(self, module: Any) -> Layer:
        return LayerNorm(list(module.normalized_shape), 1e-5, affine=False, bias=False)


class OnePlusLayerNorm(Foreign):
    """The 1 is added in the weight's own dtype, where `zero_centered_gamma` would add it in fp32."""

    def read(self, module: Any) -> Layer:
        return LayerNorm.read(module)

    def operand(self, name: str, parameter: Tensor) -> Tensor:
        return parameter + 1 if name == "weight" else parameter


class MegatronLinear(Foreign):
    def read(self, module: Any) -> Layer:
        if (
            module.config.defer_embedding_wgrad_compute
            and getattr(module, "grad_output_buffer", None) is not None
        ):
            raise ValueError("it defers its weight gradient")
        bias = module.bias is not None
        return Linear(
            [getattr(module, "input_size_per_partition", module.input_size)],
            out=getattr(module, "output_size_per_partition", module.output_size),
            bias=bias,
            return_bias=bias and bool(module.skip_bias_add),
            fuse_wgrad_accumulation=bool(module.gradient_accumulation_fusion),
        )


class MegatronColumn(MegatronLinear):
    """Its weight may be an argument of the call, as that of a tied output layer is."""

    def parallel_mode(self, module: Any) -> str | None:
        leaves_the_sum = module.disable_grad_reduce and not module.sequence_parallel
        return None if module.explicit_expert_comm or leaves_the_sum else "column"

    def passed(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        named = dict(zip(("weight", "runtime_gather_output"), args, strict=False)) | kwargs
        gathers = named.get("runtime_gather_output")
        if (
            module.gather_output if gathers is None else gathers
        ) and module.output_size_per_partition < module.output_size:
            raise UnsupportedLayer("it gathers its output")
        return {} if named.get("weight") is None else {"weight": named["weight"]}


class MegatronRow(MegatronLinear):
    def parallel_mode(self, module: Any) -> str | None:
        return None if module.explicit_expert_comm else "row"

    def passed(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        if not module.input_is_parallel and module.input_size_per_partition < module.input_size:
            raise UnsupportedLayer("it scatters its input")
        return {}


_TRANSFORMERS: dict[str, Foreign] = {
    "Conv1D": Conv1D(Linear),
    "OlmoLayerNorm": BareLayerNorm(LayerNorm),
    **dict.fromkeys(hugging_face.LIKE_LLAMA, WeightedNorm(RMSNorm, ("narrow_affine",))),
    **dict.fromkeys(hugging_face.LIKE_T5, WeightedNorm(RMSNorm, ("narrow_affine", "narrow_terms"))),
    **dict.fromkeys(hugging_face.LIKE_OLMO2, WeightedNorm(RMSNorm)),
    **dict.fromkeys(hugging_face.LIKE_GEMMA, WeightedNorm(RMSNorm, zero_centered_gamma=True)),
    **dict.fromkeys(hugging_face.LIKE_COHERE, WeightedNorm(LayerNorm)),
    **dict.fromkeys(hugging_face.LIKE_NEMOTRON, OnePlusLayerNorm(LayerNorm)),
}
TABLES: dict[str, dict[str, Foreign]] = {  # by top-level package, and then by class
    "transformers": _TRANSFORMERS,
    "megatron": {"ColumnParallelLinear": MegatronColumn(Linear), "RowParallelLinear": MegatronRow(Linear)},
}


def package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def foreign_of(module: nn.Module) -> Foreign | None:
    """The entry of the module's class, or of its nearest base that has one."""
    for cls in type(module).__mro__:
        if entry := TABLES.get(package_of(cls), {}).get(cls.__name__):
            return entry if entry.applies(module) else None
        if has_own_formula(cls, module):
            break
    return None


def has_own_formula(cls: type, module: nn.Module) -> bool:
    """In `transformers`, a subclass of torch's layers may normalize another axis, or return a routing."""
    if package_of(cls) != "transformers" or "forward" not in vars(cls):
        return False
    if isinstance(module, nn.LayerNorm) and getattr(module, "data_format", None) == "channels_last":
        return False  # ConvNeXt's and its copies
    return cls.__name__ not in hugging_face.LIKE_THEIR_BASE
