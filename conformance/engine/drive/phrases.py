"""The statements that build a case's layer and call it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.program import Call
from conformance.engine.drive.construction import dtype_keyword
from conformance.engine.drive.source import SUITE, Source
from conformance.engine.floats import OPERAND_DTYPES
from conformance.engine.inputs.data import Data
from conformance.engine.inputs.memory import leading_shape, strides_of
from conformance.layers.description import RETURNED_BIAS, Layer
from conformance.layers.recipes import Code

MODULES = ("layer", "second")
IGNORED_RECIPE = "delayed"  # of the outer region, where the inner one turns FP8 off
MOST_SPELLED = 32  # values of a constant; more are given like any other tensor
TRIAL_ROWS = 16  # of each group, in a call whose results do not matter


def variable(name: str, call: Call) -> str:
    """For an input, an output or a gradient of one call. Evaluations share the number 0."""
    return f"{name}_{max(call.index + 1, 0)}"


def listed(texts: Iterable[str]) -> str:
    return f"[{', '.join(texts)}]"


class Phrases(Source):
    """The program finds `layers`, `DEVICE` and `given`, with the primitives and some modules."""

    def __init__(self, case: Case, data: Data, dtype: torch.dtype) -> None:
        super().__init__()
        self.case, self.layer, self.data, self.dtype = case, case.description, data, dtype
        self.params_dtype = dtype if case.autocast == "off" else torch.float32
        self.extra_keywords: dict[str, str] = {}  # of the constructor
        self.region_keywords: dict[str, str] = {}  # of the FP8 `autocast`
        self.taps: Callable[[Call], str] | None = None  # gives what surrounds a call, to see inside it
        self.temporaries: dict[str, None] = {}  # the variables of this optimizer step's calls
        self.running = case.recipe if case.fp8 else IGNORED_RECIPE  # a life may change it
        self._has_shared_splits = False

    def bind(self, name: str, expression: str) -> str:
        self.say(f"{name} = {expression}")
        self.temporaries[name] = None
        return name

    def values(self, name: str, values: Tensor, dtype: torch.dtype | None = None) -> str:
        return self.given(name, values, None if dtype == self.dtype else dtype)

    def dtype_of(self, name: str, otherwise: torch.dtype) -> torch.dtype:
        """Of an operand, an output or a whole. In float64, every floating-point tensor has that."""
        own = OPERAND_DTYPES.get(self.layer.dtypes.get(name, ""), otherwise)
        return self.dtype if self.dtype == torch.float64 and own.is_floating_point else own

    # Construction

    def constructor(self, case: Case, dtype: torch.dtype, device: str = "DEVICE", **extra: str) -> str:
        if self.layer.function:
            return f"AsModule(layers.{case.layer})"
        keywords = case.keywords() | dtype_keyword(self.layer, dtype)
        options = _reprs(keywords) | self.extra_keywords | extra
        sizes = [str(size) for size in case.description.sizes()]
        if case.aliases:
            options.pop("params_dtype", None)
            options |= {"hidden_size": sizes.pop(), "dtype": str(dtype)}
        return _construction(case.layer, sizes, options, device)

    def build(self, name: str) -> None:
        """The module, arrived at in the way that the case's `made` names."""
        case, dtype = self.case, self.params_dtype
        if case.stored != "off":
            # Under delayed scaling, a random initialisation would leave its amax in the history.
            inits = dict.fromkeys(self.layer.init_methods, "torch.nn.init.ones_")
            storage = f"layers.quantized_model_init(recipe={self.recipe()})"
            with self.under(storage, "torch.no_grad()" if case.stored == "no_grad" else ""):
                self.say(f"{name} = {self.constructor(case, dtype, **inits)}")
        elif case.made in ("converted", "reused"):
            other = torch.bfloat16 if dtype == torch.float32 else torch.float32
            self.say(f"{name} = {self.constructor(case, other)}")
            if case.made == "reused":
                splits = [str([TRIAL_ROWS] * len(case.splits))] if self.layer.grouped else []
                arguments = self.on_ones(TRIAL_ROWS * len(case.m_splits), other, splits)
                self.say(f"{name}.requires_grad_(False)({arguments})", f"{name}.requires_grad_()")
            self.say(f"{name} = {name}.to({dtype})")
        elif case.made == "meta":
            self.build_on_meta(name)
            still_meta = f"any(p.is_meta for p in {name}.parameters())"
            self.say(f"{name} = {name}.to_empty(device=DEVICE) if {still_meta} else {name}.to(DEVICE)")
        else:
            self.say(f"{name} = {self.constructor(case, dtype)}")
        if dtype == torch.float64 and not self.layer.takes_dtype:
            self.say(f"{name}.double()")
        if case.made == "copied":
            self.say(f"original, {name} = {name}, copy.deepcopy({name})")
            with self.block("for parameter in original.parameters()"):
                self.say("parameter.data.fill_(nan)  # in case the copy still reads them")
        self.say(f"suite.check_parameters({name}, {name!r})", topic=SUITE)
        if case.late_group:
            self.say(f"Offered({name}, {case.layer!r}).set_tensor_parallel_group(group)")
        if case.made == "eval":
            self.say(f"{name}.eval()")

    def build_on_meta(self, name: str, **extra: str) -> None:
        self.say(f"{name} = {self.constructor(self.case, self.params_dtype, repr('meta'), **extra)}")
        with self.block(f'if hasattr({name}, "reset_parameters")'):
            self.say(f"{name}.reset_parameters()")

    # Regions

    def recipe(self) -> str:
        case, setting = self.case, self.case.setting_under(self.running)
        keywords = setting.keywords() | ({"amax_history_len": case.history} if setting.kind.delayed else {})
        keywords |= case.recipe_keywords() if self.running == case.recipe else {}
        if "fp8_format" in keywords:
            keywords["fp8_format"] = Code(f"recipes_of(layers).Format.{case.format}")
        return f"recipes_of(layers).{setting.kind.class_name}({', '.join(_spelled(_reprs(keywords)))})"

    def region(self, event: str = "") -> str:
        """What surrounds the calls of one forward step."""
        if event == "plain" or not (self.case.fp8 or self.case.nested):
            return ""
        options = {"enabled": "False", "calibrating": "True"} if event == "calibrate" else {}
        options |= {"recipe": self.recipe()} | self.region_keywords
        return f"layers.autocast({', '.join(_spelled(options))})"

    def own_region(self) -> str:
        """What surrounds one call, inside its checkpoint if it has one."""
        if self.case.nested and not self.case.fp8:
            return "layers.autocast(enabled=False)"
        return self.region() if self.case.inside or self.case.nested else ""

    def autocast(self, options: str = "") -> str:
        return "" if self.case.autocast == "off" else f"torch.autocast(DEVICE.type, {self.dtype}{options})"

    # Operands

    def ones(self, rows: int, dtype: torch.dtype, extra_columns: int = 0) -> list[str]:
        """An expression for each input. The first gets the extra columns."""
        shapes = self.layer.shapes(rows)
        sizes = [shapes[name] for name in self.layer.inputs]
        sizes[0] = (*sizes[0][:-1], sizes[0][-1] + extra_columns)
        return [f"torch.ones({size}, dtype={dtype}, device=DEVICE)" for size in sizes]

    def on_ones(self, rows: int, dtype: torch.dtype, more: list[str]) -> str:
        """The arguments of a call whose results do not matter."""
        call = Call(0, 0, None, (rows,))
        return ", ".join(self.arguments(call, self.ones(rows, dtype), more, self.constants(call)))

    def constants(self, call: Call) -> dict[str, str]:
        """An expression for each."""
        found, operands = {}, self.data.layer_of(call).constants
        for name, values in self.data.constants(call).items():
            dtype, stated = self.dtype_of(name, self.dtype), operands[name].values
            if stated and values.ndim == 1 and len(values) <= MOST_SPELLED:
                found[name] = f"torch.tensor({stated}, dtype={dtype}, device=DEVICE)"
            else:
                found[name] = self.values(variable(name, call), values, dtype)
        return found

    def arguments(
        self, call: Call, inputs: list[str], more: list[str], constants: dict[str, str] | None = None
    ) -> list[str]:
        """Of forward. `more` follow the positional ones. By default the constants are the call's own."""
        layer = self.data.layer_of(call)
        texts = dict(zip(layer.inputs, inputs, strict=True))
        texts |= constants or {name: variable(name, call) for name in layer.constants}
        return _forward_arguments(layer, texts, more)

    def place(self, name: str, label: str, values: Tensor, dtype: torch.dtype, layout: str) -> str:
        """A watched copy of some rows, with the case's leading dimensions."""
        case, expression = self.case, self.values(name, values, dtype)
        shape = tuple(values.shape)
        if self.layer.has_rows:
            shape = (*leading_shape(len(values) * case.repeat, case.dims), values.shape[-1])
        if case.repeat > 1:
            expression += f".repeat_interleave({case.repeat}, 0)"
        self.bind(name, f"{expression}.reshape{shape}" if case.dims > 2 else expression)
        if case.stream == "side":
            self.say("streams.stall()", topic=SUITE)
        if case.repeat == 1:
            more = {"offset": ", offset=1", "vast": ", around=None"}.get(layout, "")
            if layout == "contiguous" and not self.layer.has_rows:
                more = ", first=True"  # Transformer Engine's attention refuses a storage offset
            topic = "watched" if layout == "contiguous" else ""
            self.say(f"{name} = lay_out({name}, {strides_of(shape, layout)}{more})", topic=topic)
        watched = name if layout == "vast" else f"memory_of({name})"
        self.say(f"watched.add({label!r}, {watched})", topic="watched")
        return name

    def inputs(self, call: Call) -> list[str]:
        """Binds every operand, and returns the variables of the inputs."""
        case, found = self.case, []
        for name, expression in self.constants(call).items():
            self.say(f"watched.add({name!r}, {self.bind(variable(name, call), expression)})", topic="watched")
        for name in self.layer.inputs:
            values, dtype = self.data.input(call, name), self.dtype_of(name, self.dtype)
            if case.autocast == "on":
                # A norm may read its input before or after the cast, so there both must be the same.
                keep = self.layer.norm or case.x == "broadcast"
                values, dtype = values if keep else self.data.before_autocast(values), torch.float32
            found.append(self.place(variable(name, call), name, values, dtype, case.x))
        names, dim = self.layer.packing
        if views := ", ".join(variable(name, call) for name in names):
            self.say(f"{views} = packed([{views}], {dim})")
            self.say(
                f"watched.add('the packed inputs', memory_of({variable(names[0], call)}))", topic="watched"
            )
        for name, x in zip(self.layer.inputs, found, strict=True):
            if not {"input", name} & set(case.frozen) and call.index >= 0:
                watch = f'lambda grad: watched.add("an earlier {name}.grad", grad)'
                self.say(f"{x}.requires_grad_()")
                self.say(f"{x}.register_hook({watch})", topic="watched")
        return found

    def splits(self, counts: Iterable[int], repeat: int) -> str:
        case, rows = self.case, [count * repeat for count in counts]
        dtype = torch.int32 if case.int32 else torch.int64
        return (
            f"torch.tensor({rows}, dtype={dtype}, device=DEVICE)" if case.splits_as == "tensor" else str(rows)
        )

    def _splits_of(self, call: Call) -> str:
        if not self.case.refilled:
            return self.bind(variable("m_splits", call), self.splits(call.splits, self.case.repeat))
        target = "m_splits[:]" if self._has_shared_splits else "m_splits"
        self.say(f"{target} = {self.splits(call.splits, self.case.repeat)}")
        self._has_shared_splits = True
        return "m_splits"

    # Calls

    def call(self, call: Call, inputs: list[str], splits: str = "") -> None:
        """Binds `variable(name, call)` for each result. `splits` is a variable that the caller has made."""
        case, module = self.case, MODULES[call.module]
        more = [splits or self._splits_of(call)] if self.layer.grouped else []
        options = [] if call.first is None else [f"is_first_microbatch={call.first}"]
        options += [f"{name}=True" for name in ("fp8_output", "fp8_grad") if getattr(case, name)]
        names = [variable(name, call) for name in self.layer.results]
        self.temporaries |= dict.fromkeys(names)
        targets = ", ".join(f"*{n}" if n == variable(RETURNED_BIAS, call) else n for n in names)
        taps = self.taps(call) if self.taps else ""
        recompute = case.recompute if call.index >= 0 else "off"
        if recompute in ("reentrant", "checkpoint"):
            function, formal = variable("forward", call), list(self.layer.inputs)
            with self.block(f"def {function}({', '.join(formal)})"):
                inner = [*self.arguments(call, formal, more), *options]
                self.say(f"return {self._invoke(module, inner, 'result', taps)}")
            checkpoint = "layers.checkpoint" if case.fp8 else "torch.utils.checkpoint.checkpoint"
            arguments = [function, *inputs, f"use_reentrant={recompute == 'reentrant'}"]
            arguments += [] if case.fp8 or case.draws else ["preserve_rng_state=False"]
            self.say(f"{targets} = {checkpoint}({', '.join(arguments)})")
        else:
            copies = "torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)"
            whole = names[0] if len(names) == 1 else "result"
            with self.under(copies if recompute == "copies" else ""):
                flat = self._invoke(module, [*self.arguments(call, inputs, more), *options], whole, taps)
            if whole == "result":
                self.say(f"{targets} = {flat}", "del result")
        if case.fp8_output and case.fp8:
            self.say(f"{names[0]} = {names[0]}.dequantize()")
        self.say(f"suite.check_leaves({module}, {module!r})", topic=SUITE)
        # Reading a tensor back would wait for a stalled stream, or end a graph's capture.
        if more and case.stream == "default" and case.also != "graphed":
            rows = [count * case.repeat for count in call.splits]
            self.say(f"suite.check_splits({more[0]}, {more[0]!r}, {rows})", topic=SUITE)

    def earlier_call(self, call: Call) -> None:
        layer = self.data.layer_of(call)
        if (earlier := layer.earlier_call()) is None:
            return

        def fill(source: Layer) -> None:
            for name, operand in source.constants.items():
                if earlier.constants[name] != layer.constants[name]:
                    self.say(f"{variable(name, call)}.copy_(torch.tensor({operand.values}))")

        fill(earlier)
        self._call_aside(MODULES[call.module], earlier, call)
        fill(layer)

    def later_layer(self, call: Call) -> None:
        if later := self.data.layer_of(call).later_layer():
            sizes, options = map(str, later.sizes()), _reprs(later.keywords())
            self.say(f"neighbour = {_construction(self.case.layer, sizes, options)}")
            self._call_aside("neighbour", later, call)

    def _call_aside(self, module: str, layer: Layer, call: Call) -> None:
        """On the operands of `call`. Its result is dropped."""
        operands = {name: variable(name, call) for name in (*layer.inputs, *layer.constants)}
        self.say(f"{module}({', '.join(_forward_arguments(layer, operands))})")

    def _invoke(self, module: str, arguments: list[str], name: str, taps: str) -> str:
        """Binds `name` to what the layer returns. Returns it with no list inside, for a checkpoint."""
        with self.under(self.own_region(), taps):
            self.say(f"{name} = {module}({', '.join(arguments)})")
        self.say(f"suite.check_form({name}, {name!r})", topic=SUITE)
        if self.layer.grouped and self.layer.returned_bias:
            return f"{name}[0], *{name}[1], *{name}[2:]"
        return name if len(self.layer.results) == 1 else f"tuple({name})"


def _construction(layer: str, sizes: Iterable[str], options: dict[str, str], device: str = "DEVICE") -> str:
    return f"construct({', '.join([f'layers.{layer}', *sizes, *_spelled(options)])}, device={device})"


def _forward_arguments(layer: Layer, operands: dict[str, str], more: Iterable[str] = ()) -> list[str]:
    """`operands` has an expression for each input and constant. `more` follow the positional arguments."""
    positional, keywords = layer.arguments({name: Code(text) for name, text in operands.items()})
    return [*map(repr, positional), *more, *_spelled(_reprs(keywords))]


def _reprs(values: dict[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items()}


def _spelled(options: dict[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in options.items()]
