"""Checks of attention's arguments that the ordinary program has no place for."""

from typing import Any

from conformance.engine.bounds.balls import Sum
from conformance.engine.checks.trial import Trial
from conformance.engine.judge.expectation import Expectation
from conformance.engine.judge.lockstep import Judge


def forked(judge: Judge) -> None:
    """This tracker's `fork` puts the default generators back, so a draw inside it leaves no trace."""
    code, call = (trial := Trial(judge, steps=None)).code, trial.call
    with (
        code.block("def fork(*name)"),
        code.under("torch.random.fork_rng([DEVICE] if DEVICE.type == 'cuda' else [])"),
    ):
        code.say("yield")
    methods = "{'fork': staticmethod(contextlib.contextmanager(fork)), 'get_states': dict}"
    code.say(f"Tracker = type('Tracker', (), {methods})", "watched = Watch()")
    on_gpu = "torch.cuda.get_rng_state(DEVICE).tolist() if DEVICE.type == 'cuda' else []"
    code.say(f"random_state = lambda: (torch.get_rng_state().tolist(), {on_gpu})")
    arguments = ", ".join(code.arguments(call, code.inputs(call), []))
    for extra, expected in (({}, "the tracker's"), ({"sequence_parallel": "True"}, "the default one")):
        built = code.constructor(judge.case, code.params_dtype, get_rng_state_tracker="Tracker", **extra)
        code.say(f"layer = {built}", "before = random_state()", f"layer({arguments})")
        label = "the random stream" + " under sequence_parallel" * bool(extra)
        trial.require(
            "ATT-10",
            label,
            expected,
            """"the tracker's" if random_state() == before else "the default one\"""",
        )


def logits(judge: Judge) -> None:
    code, call = (trial := Trial(judge, steps=None)).code, trial.call
    code.say(f"layer = {code.constructor(judge.case, code.params_dtype, return_max_logit='True')}")
    code.say("watched = Watch()")
    code.say(f"result = layer({', '.join(code.arguments(call, code.inputs(call), []))})")
    shapes = "[list(part.shape) for part in result] if isinstance(result, tuple | list) else 'one tensor'"
    heads = judge.data.shape(call, "query")[-2]
    if trial.require("API-8", "the result", [list(judge.data.shape(call, "output")), [heads]], shapes):
        attention: Any = judge._bound(call, code.steps[0]).stages["output"]
        largest = attention.largest_scores()
        due = Expectation("ATT-7", largest.mid, judge.data.dtype, [Sum.of(largest)])
        found = judge.values.widen(trial.loop.evaluate("result[1]"))
        judge.values.judge("max_logit", found, due, trial.target("result[1]", "value"))
