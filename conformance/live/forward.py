"""What a live call's forward shows at once: how it computes, and the form of its results."""

from typing import Any

import torch
from torch import Tensor, nn

from conformance.engine.drive.primitives import same_bits
from conformance.engine.drive.results import require_shape
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import DTYPES
from conformance.engine.judge.values import ValueJudge
from conformance.engine.signals import Malformed
from conformance.live.foreign import foreign_of
from conformance.live.observation import Context, Observation, Violation
from conformance.live.recognition import TORCH_LAYERS
from conformance.live.tensor_parallel import output_shape

DTYPE_NAMES: dict[torch.dtype, Any] = {dtype: name for name, dtype in DTYPES.items()}


class _Violations(FindingLog):
    """Keeps state verdicts in the form that a capture stores."""

    def __init__(self, found: list[Violation]) -> None:
        super().__init__()
        self.found = found

    def require(
        self, clause: str, tensor: str, expected: object, observed: object, *_: Any, **__: Any
    ) -> bool:
        if expected != observed:
            self.found.append(Violation(clause, tensor, str(expected), str(observed)))
        return expected == observed


def note_precision(
    context: Context, module: nn.Module, declared: set[str], x: Tensor, output: Tensor
) -> None:
    spec = context.spec
    dtype = (x if "output" in spec.dtypes else output).dtype
    if "narrow_affine" in declared and foreign_of(module) and x.element_size() < dtype.itemsize:
        dtype = x.dtype  # it rounds to this, and then multiplies by a wider weight
    context.dtype = DTYPE_NAMES[dtype]
    if dtype == torch.float32 and any(stage.multiplies for stage in spec.stages):
        context.tf32 = "tf32" in declared or (x.is_cuda and _cublas_may_use_tf32(module))
    context.narrow_affine = "narrow_affine" in declared
    context.narrow_scores = "narrow_scores" in declared
    context.narrow_terms = "narrow_terms" in declared


def check(
    observation: Observation,
    module: nn.Module,
    inputs: dict[str, Tensor],
    outputs: dict[str, Tensor],
    biases: list[Any],
) -> None:
    """Notes each wrong state, and adds the outputs of the right shape. `inputs` are as they are now."""
    context, given, spec = observation.context, observation.given, observation.context.spec
    x = next((given[name] for name in inputs), outputs["output"])
    log, shapes = _Violations(context.breaches), observation.shapes()
    for name, tensor in outputs.items():
        trailing = spec.shape if shapes[name][-1] == spec.width else [shapes[name][-1]]
        shape = [*x.shape[: -len(spec.shape)], *trailing] if spec.has_rows else list(shapes[name])
        try:
            require_shape(name, tensor, output_shape(context.sharding, name, shape))
            observation.found[name] = tensor.detach()
        except Malformed as error:
            log.malformed(error)
    for name, tensor in inputs.items():
        log.require("MEM-1", name, "unchanged", "unchanged" if same_bits(given[name], tensor) else "changed")
    # torch's norms return fp32 under autocast, and a router or a head may compute in it on purpose.
    if not spec.projections or (isinstance(module, TORCH_LAYERS) and context.dtype == "fp32"):
        return
    values = ValueJudge(log, spec, torch.get_autocast_dtype(x.device.type) if context.autocast else x.dtype)
    for name, tensor in outputs.items():
        values.judge_dtype(name, tensor)
    if parts := [given[name] for name, one in spec.parameters.items() if one.whole == spec.returned_bias]:
        if foreign_of(module):  # it returns the parameter itself, also under autocast
            values.dtype = parts[0].dtype
        exact = torch.cat([part.flatten() for part in parts]).to(values.dtype)
        values.judge_returned_biases(list(biases[0]) if spec.grouped else biases, exact.chunk(spec.groups))


def _cublas_may_use_tf32(module: nn.Module) -> bool:
    packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return "transformer_engine" in packages or torch.backends.cuda.matmul.fp32_precision == "tf32"
