"""Checks of arguments that the ordinary program has no place for."""

from dataclasses import replace

from conformance.engine.checks.trial import Trial
from conformance.engine.judge.lockstep import Judge


def tracker(judge: Judge) -> None:
    """The tracker's `fork` holds the stream's name while it is open, and each `init_method` looks."""
    code = (trial := Trial(judge, steps=None)).code
    code.say("forks, seen = [], set()")
    with code.block("def fork(name='the default stream')"):
        code.say("forks.append(name)", "yield", "forks.pop()")
    methods = "{'fork': staticmethod(contextlib.contextmanager(fork)), 'get_states': dict}"
    code.say(f"Tracker = type('Tracker', (), {methods})")
    options = dict.fromkeys(judge.layer.init_methods, "lambda t: seen.add(', '.join(forks) or 'no stream')")
    names_one = judge.layer.has_rows and not judge.layer.norm  # only a GEMM alone takes `rng_tracker_name`
    stream = "experts" if names_one else "the default stream"
    options |= {"get_rng_state_tracker": "Tracker"} | (
        {"rng_tracker_name": repr(stream)} if names_one else {}
    )
    code.say(f"layer = {code.constructor(judge.case, code.params_dtype, **options)}")
    trial.require("API-10", "the random streams of init_method", [stream], "sorted(seen)")


def buffers(judge: Judge) -> None:
    """On these data every result is exact, so a call without buffers shows what they must hold."""
    code, call = (trial := Trial(judge, steps=1)).code, trial.call
    (x,), dy = code.inputs(call), code.given("dy", judge.data.grad_outputs(call)["output"])
    code.say(f"x, splits = {x}.detach().flatten(0, -2).requires_grad_(), {code.splits(call.splits, 1)}")
    first = "[0]" if judge.layer.results[1:] else ""
    with code.under(code.autocast()):
        code.say(f"plain = layer(x, splits){first}")
        code.say("out, dgrad_out = (torch.full_like(like, nan, dtype=plain.dtype) for like in (plain, x))")
        code.say(f"output = layer(x, splits, out=out, dgrad_out=dgrad_out){first}")
    code.before_backward()
    code.say(f"(dx,), (returned,) = (torch.autograd.grad(y, x, {dy}) for y in (plain, output))")
    pairs = {"out": "plain", "output": "plain", "dgrad_out": "dx", "returned": "dx"}
    for name, expected in pairs.items():
        label = "the input gradient" if name == "returned" else name
        trial.require(
            "API-8", f"wrong elements of {label}, with buffers", 0, f"differing({name}, {expected})"
        )


def unbiased(judge: Judge) -> None:
    """Megatron asks for the bias whether or not there is one, and unpacks the result."""
    code, layer = (trial := Trial(judge, steps=None)).code, judge.layer
    code.say(f"layer = {code.constructor(judge.case, code.params_dtype, return_bias='True')}")
    code.say(f"result = layer({code.trial_arguments()})")
    count = "len(result) if isinstance(result, tuple | list) else 1"
    if trial.require("API-8", "the number of results", len(layer.outputs) + 1, count):
        biases = "result[1] or []" if layer.grouped else "result[1:2]"
        trial.require("API-8", "elements of no bias", 0, f"sum(b.numel() for b in {biases} if b is not None)")


def restacked(judge: Judge) -> None:
    """A state dict of separate experts loads into single parameters, and theirs into separate ones."""
    code, case = (trial := Trial(judge, steps=None)).code, judge.case
    apart = replace(case, single="off")
    for name, kind in (("apart", apart), ("stacked", case), ("again", apart)):
        code.say(f"{name} = {code.constructor(kind, code.params_dtype)}")
    for name, parameter in apart.description.parameters.items():
        code.say(f"apart.{name}.data.copy_({code.given(name, judge.data.parameter(parameter, 0, 0))})")
    code.say("stacked.load_state_dict(apart.state_dict())", "again.load_state_dict(stacked.state_dict())")
    for name, parameter in apart.description.parameters.items():
        trial.require("API-6", f"wrong elements of {name}", 0, f"differing(again.{name}, apart.{name})")
        if parameter.role in judge.layer.parameters:
            whole = f"stacked.state_dict()[{parameter.role!r}].flatten()"
            part = f"{whole}.chunk({len(case.splits)})[{parameter.index[0]}]"
            trial.require(
                "API-6", f"wrong elements of stacked {name}", 0, f"differing({part}, apart.{name}.flatten())"
            )
