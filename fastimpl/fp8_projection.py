"""The projection in FP8. Blocks run along the summed dimension, so each GEMM reads its own forms (FP-12):

fprop: x rowwise, W rowwise.  dgrad: dy rowwise, W columnwise.  wgrad: dy columnwise, x columnwise.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastimpl.arguments import Setting
from fastimpl.cast import as_rows
from fastimpl.fp8_state import Fp8Call, Gemms, SlotQuantizer
from fastimpl.kernels import elementwise, gemm_fp8, quantize
from fastimpl.kernels.gemm import Store
from fastimpl.kernels.groups import Splits
from fastimpl.kernels.quantize import Operand, Quantized
from fastimpl.kernels.quantize import Quantizer as Rule
from fastimpl.parameters import Layout
from fastimpl.projection import Projection, Site
from fastimpl.quantized_tensor import Forms, QuantizedTensor, differentiably
from fastimpl.quantizer import rule_of
from fastimpl.recipe import DelayedScaling, MXFP8BlockScaling, Recipe

if TYPE_CHECKING:
    from fastimpl.gemm_layer import GemmLayer


def kind_of(fp8: Fp8Call) -> type[Projection]:
    if not fp8.enabled:
        return CalibratingProjection
    return Fp8Projection if getattr(fp8.recipe, "backward_override", None) is None else Fp8ForwardProjection


def check_weight_shape(site: Site, recipe: Recipe) -> None:
    shape = (site.weight.rows, site.weight.shapes[0][-1])
    multiple = _multiple(recipe)
    if shape[0] % multiple or shape[1] % multiple:
        raise ValueError(
            f"{site.name} has shape {list(shape)}, "
            f"but {type(recipe).__name__} needs a multiple of {multiple} in both dimensions"
        )


def _multiple(recipe: Recipe) -> int:
    return 32 if isinstance(recipe, MXFP8BlockScaling) else 16


class _WithState(Projection):
    def __init__(
        self,
        layer: "GemmLayer",
        site: Site,
        setting: Setting,
        needs_dx: bool,
        applies_bias: bool,
        splits: Splits | None = None,
    ) -> None:
        super().__init__(layer, site, setting, needs_dx, applies_bias, splits)
        assert setting.fp8 is not None
        self.fp8 = setting.fp8
        self.site = site
        self.setting = setting
        self.gemms = Gemms(site.position, 1 if splits is None else splits.count)
        self._check(layer)

    def _check(self, layer: "GemmLayer") -> None:
        pass


class CalibratingProjection(_WithState):
    """High precision, but the input's and the weight's amax are recorded."""

    def _fprop(self, x: Any, local: Any, weight: Any, bias: Any, out: Tensor | None) -> tuple[Tensor, Any]:
        self.fp8.start(self.weights.device)
        for role, values, splits in (("input", x, self.splits), ("weight", weight, None)):
            amax = self.fp8.rule(role, self.gemms).amax
            assert amax is not None
            quantize.record_amax(values, amax, splits)
        return super()._fprop(x, local, weight, bias, out)


class Fp8ForwardProjection(_WithState):
    """FP8 in forward only: `backward_override` runs backward on the original or the dequantized operands."""

    quantizes_backward = False

    def _check(self, layer: "GemmLayer") -> None:
        """Refuses now whatever backward could not take (FP-16)."""
        recipe = self.fp8.recipe
        check_weight_shape(self.site, recipe)
        multiple = _multiple(recipe)
        needs = f"{type(recipe).__name__} needs a multiple of"
        if self.splits is not None:
            if any(size % multiple for size in self.splits.sizes or ()):
                raise ValueError(
                    f"m_splits is {list(self.splits.sizes or ())}, but {needs} {multiple} in each"
                )
        else:
            rows, sharding = self.setting.rows, self.sharding
            if sharding is not None and sharding.sequence and (sharding.column or self.site.position > 0):
                rows *= sharding.size
            if multiple == 16 and not self.needs_dw:
                multiple = 8  # Only wgrad sums over the rows.
            if rows % multiple:
                raise ValueError(f"inp has {rows} rows, but {needs} {multiple}")
        if (
            isinstance(recipe, DelayedScaling)
            and self.needs_dw
            and getattr(layer, "save_original_input", False)
        ):
            raise ValueError("save_original_input=True cannot be used with DelayedScaling")
        for stored in self._stored():
            made = stored.quantizer.rule()
            if made.block != rule_of(recipe, "weight").block or (made.scale is None) == isinstance(
                recipe, DelayedScaling
            ):
                raise RuntimeError(f"{self.site.name} is stored quantized for another recipe than {recipe}")

    def _stored(self) -> list[Forms]:
        """The forms of weights that are kept in FP8, unless some have to be quantized anyway."""
        weights = self.weights
        if weights.direct or (weights.declaration.layout is Layout.PIECES and len(weights.tensors) > 1):
            return []
        forms = [weight.forms for weight in weights.tensors if isinstance(weight, QuantizedTensor)]
        stacked = weights.declaration.layout is Layout.STACKED
        usable = len(forms) == len(weights.tensors) and all(f.rowwise and f.stacked == stacked for f in forms)
        return forms if usable else []

    def _rule(self, role: str, rowwise: bool = True, columnwise: bool = False) -> Rule:
        self.fp8.start(self.weights.device)
        return self.fp8.rule(role, self.gemms, rowwise, columnwise)

    def _quantized_weight(self) -> tuple[Any, Any]:
        """The rowwise form, and the columnwise one if dgrad will read it."""
        self.fp8.start(self.weights.device)
        columnwise = self.needs_dx and self.quantizes_backward
        stored = self._stored()
        if not stored:
            forms = self._cached_or_fresh(columnwise)
            return forms.rowwise, forms.columnwise if columnwise else None
        if columnwise:
            for forms in stored:
                forms.build_columnwise()  # It was made under no_grad, and is now being trained (FP-14).
        join = _listed if self.weights.declaration.layout is Layout.EXPERTS else lambda operands: operands[0]
        return join([f.rowwise for f in stored]), join([f.columnwise for f in stored]) if columnwise else None

    def _cached_or_fresh(self, columnwise: bool) -> Forms:
        """FP-15. A fresh weight is new tensors, so graphs that saved the old bytes keep their scales."""
        fp8, first = self.fp8, self.setting.is_first_microbatch
        if self.gemms in fp8.cached_weights:
            return fp8.cached_weights[self.gemms] or self._fresh(columnwise)
        forms = None
        if first is not None:
            entries = fp8.state.cache.entries
            forms = None if first else entries.get(self.site.name, (None,))[0]
            if forms and forms.rowwise and forms.rowwise.block == rule_of(fp8.recipe, "weight").block:
                if columnwise and forms.rowwise.block == (128, 128):
                    forms.build_columnwise()
            else:
                forms = None
            if forms is None or (columnwise and forms.columnwise is None):
                forms = self._fresh(columnwise)
                entries[self.site.name] = forms, self.dtype
        if fp8.replayable:
            fp8.cached_weights[self.gemms] = forms
        return forms or self._fresh(columnwise)

    def _fresh(self, columnwise: bool) -> Forms:
        quantized = quantize.quantize(self.weights.operand(), self._rule("weight", columnwise=columnwise))
        quantizer = SlotQuantizer(self.fp8.state, self.fp8.recipe, "weight", self.gemms)
        return Forms(*quantized, quantizer, stacked=self.splits is not None)

    @property
    def _dequantizes(self) -> bool:
        return getattr(self.fp8.recipe, "backward_override", None) == "dequantized"

    def _weight_operand(self) -> Any:
        rowwise, _ = self._quantized_weight()
        if not self.needs_dx:
            return rowwise, None
        if self._dequantizes and not self._stored():
            return rowwise, quantize.dequantize(rowwise, self.dtype)
        return rowwise, self.weights.operand()

    def _bias_operand(self) -> Any:
        # FP-17: beside FP8 operands, an fp32 bias is added as bf16.
        return self.applied and self.applied.operand(torch.bfloat16 if self.dtype is torch.float32 else None)

    def _multiply(self, x: Any, weight: Any, bias: Any, out: Tensor | None) -> Tensor:
        out = self._result(out, len(x.data), self.out_features)
        gemm_fp8.fprop(x, weight[0], bias, self.splits, out=out)
        return out

    def _result(self, out: Tensor | None, rows: int, columns: int) -> Tensor:
        return (
            torch.empty((rows, columns), dtype=self.dtype, device=self.weights.device) if out is None else out
        )

    def _fprop(self, x: Any, local: Any, weight: Any, bias: Any, out: Tensor | None) -> tuple[Tensor, Any]:
        rowwise = quantize.quantize(x, self._rule("input"), self.splits).rowwise
        return self._multiply(rowwise, weight, bias, out), local

    def _dgrad_operand(self, weight: Any) -> Any:
        return weight[1]

    def _wgrad_operand(self, inp: Any) -> Any:
        x = super()._wgrad_operand(inp)
        if not self._dequantizes:
            return x
        # These recipes have no state, so quantizing again gives the bytes that forward multiplied.
        return self._round_trip(x, "input")

    def _round_trip(self, rows: Tensor, role: str) -> Tensor:
        rowwise = quantize.quantize(rows, self._rule(role), self.splits).rowwise
        assert rowwise is not None
        return quantize.dequantize(rowwise, self.dtype, self.splits)

    def fp8_output(self, out: Tensor) -> Tensor:
        later = SlotQuantizer(self.fp8.state, self.fp8.recipe, "output", self.gemms)
        return differentiably(out, self._rule("output"), later)


def _listed(operands: list[Any]) -> gemm_fp8.Operand:
    return gemm_fp8.Operand(
        [each.data for each in operands], [each.scale_inv for each in operands], operands[0].block
    )


class Fp8Projection(Fp8ForwardProjection):
    quantizes_backward = True
    _updates_scales = False

    def input_rule(self) -> Rule | None:
        if self.sharding is not None and self.sharding.column and self.sharding.sequence:
            return None  # Quantizing comes after the gather, so that all ranks agree on the scales.
        return self._rule("input", columnwise=self.needs_dw)

    def grad_rule(self) -> Rule | None:
        return (
            self._rule("grad_output", self.needs_dx, self.needs_dw)
            if self.needs_dx or self.needs_dw
            else None
        )

    def _weight_operand(self) -> Any:
        updates = self.fp8.updates
        self._updates_scales = self.needs_dy and updates is not None and updates.claim_backward()
        return self._quantized_weight()

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().backward(*args, **kwargs)
        if self._updates_scales and self.fp8.updates is not None:
            self.fp8.updates.run(gradient=True)
        return result

    @staticmethod
    def _rows(tensor: Any, width: int, dtype: torch.dtype) -> Any:
        return tensor if isinstance(tensor, Quantized) else as_rows(tensor, width, dtype)

    def _fprop(self, x: Any, local: Any, weight: Any, bias: Any, out: Tensor | None) -> tuple[Tensor, Any]:
        if not isinstance(x, Quantized):
            rule = self._rule("input", columnwise=self.needs_dw and not self.keeps_original)
            x = quantize.quantize(x, rule, self.splits)
        return self._multiply(x.rowwise, weight, bias, out), x._replace(rowwise=None)

    def _grad_operands(self, dy: Any) -> tuple[Any, Any]:
        if isinstance(dy, Quantized):
            return dy
        rule = self.grad_rule()
        return (None, None) if rule is None else quantize.quantize(dy, rule, self.splits)

    def _dgrad(self, dy: Any, weight: Any, out: Tensor | None) -> Tensor:
        dx = self._result(out, len(dy.data), self.in_features)
        gemm_fp8.dgrad(dy, weight, self.splits, out=dx)
        return self._round_trip(dx, "grad_input") if self.setting.fp8_grad else dx

    def _wgrad_operand(self, inp: Any) -> Any:
        if isinstance(inp, Quantized):
            return inp.columnwise
        x = Projection._wgrad_operand(self, inp)
        return quantize.quantize(
            x, self._rule("input", rowwise=False, columnwise=True), self.splits
        ).columnwise

    def _wgrad(self, dy: Any, x: Any, out: Any, stores: Store | list[Store]) -> None:
        gemm_fp8.wgrad(dy, x, out, stores, self.splits)

    def _features(self, dy: Any, start: int, count: int) -> Any:
        data, scale_inv, block = dy
        if block == (
            128,
            128,
        ):  # A piece may begin inside a block, so each feature gets a copy of its scales.
            repeated = scale_inv[:, None].expand(-1, 128, -1)
            scale_inv, block = elementwise.converted(repeated).flatten(0, 1), (1, 128)
        if block is not None:
            scale_inv = scale_inv.narrow(0, start, count)
        return Operand(data.narrow(0, start, count), scale_inv, block)

    def _detached(self, operand: Any, tensors: list[Tensor]) -> Any:
        tensors += (operand.data, operand.scale_inv)
        return operand
