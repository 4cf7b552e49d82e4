"""Runs made of plain data, for the tests of the report."""

import random

from conformance import contract
from conformance.cases import CLASSES
from conformance.cases.case import read_id
from conformance.runs.records import Comparison, Finding, Record, WrongMap
from conformance.runs.results import DeviceInfo, Expected, Header, Run

CLAUSES = {
    "VAL-1": "The output is right",
    "GRAD-1": "Every trainable parameter gets its gradient",
    "MG-1": "The weight gradient is added to main_grad",
    "MG-2": "Autograd gets None or a placeholder",
    "FP-1": "Casts saturate",
}
EVERY_CLAUSE = {clause.id: clause.title for clause in contract.CLAUSES.values()}
LAYERS = ("Linear", "LayerNormMLP", "GroupedLinear")
DEVICES = ("sim:sm_80", "cuda:0")
LONG_ID = "LayerNormMLP:dtype-fp32:rows-65:activation-swiglu:fused:overwrite-mixed:recompute-reentrant"


def make_run(records, **header):
    defaults = {
        "subject": "my_layers",
        "level": "quick",
        "devices": [DeviceInfo("sim:sm_80", True), DeviceInfo("cuda:0", False, "NVIDIA H100")],
        "versions": {"torch": "2.13.0", "python": "3.11.2"},
        "started": "2026-01-05T10:00:00+00:00",
        "clauses": CLAUSES,
        "planned": [(record.case, record.device) for record in records],
    }
    return Run(Header(**defaults | header), list(records))


def passing(case, device="sim:sm_80", used=0.2, **fields):
    fields = {"checked": {"VAL-1": used, "GRAD-1": None, "MG-1": used / 2, "MG-2": None}} | fields
    return Record(case, device, "pass", layer=case.split(":")[0], simulated="sim" in device, **fields)


def failing(case, clause="GRAD-1", tensor="bias.grad", message="is None, but a value is due", **fields):
    record = passing(case, **fields)
    record.outcome, record.clauses = "fail", [clause]
    record.findings = [Finding(clause, "state", 2, tensor, message)]
    record.steps = [
        Comparison(1, "forward of microbatch 1", "output", "value", "value", True),
        Comparison(2, "backward of microbatch 1", "weight.grad", "placeholder", "placeholder", True),
        Comparison(2, "backward of microbatch 1", tensor, "value", "None", False),
    ]
    return record


def dropped_tail(case, **fields):
    record = failing(case, "VAL-1", "output", "96 of 3120 elements are outside the bound", **fields)
    wrong = WrongMap([65, 48], [1, 1], ["0" * 48] * 64 + ["9" * 48], row_marks=[20, 41])
    record.findings[0].kind, record.findings[0].pattern = "bounded", "the last rows only"
    record.findings[0].wrong = wrong
    return record


def mixed_run(cases=120):
    """Passes, two bugs, a known failure, a crash and an unsupported case."""
    rng, records = random.Random(0), []
    for n in range(cases):
        case = f"{LAYERS[n % 3]}:dtype-fp16:width-{rng.randrange(999)}:seed-{n}:fused"
        fields = {"device": DEVICES[n % 2], "size": cases - n, "used": rng.random() ** 3}
        if n % 5 == 0:
            tensor = ("bias.grad", "fc1_bias.grad", f"bias{n % 7}.grad")[n % 3]
            records.append(failing(f"{case}:frozen-weight", tensor=tensor, **fields))
        elif n % 12 == 2:
            records.append(dropped_tail(case, **fields))
        else:
            records.append(passing(case, digest=f"{rng.getrandbits(64):016x}", **fields))
    known = failing("Linear:delay", "MG-1", "weight.main_grad", "was overwritten", expected=["entry 1"])
    known.outcome = "known"
    records += [
        known,
        Record("Linear:rows-0", "cuda:0", "crash", layer="Linear", message="The worker died of SIGSEGV"),
        Record("RMSNorm", "cuda:0", "unsupported", layer="RMSNorm", message="The subject has no RMSNorm"),
    ]
    return make_run(records, expectations=[Expected("entry 1", "MG-1", "Delayed gradients overwrite")])


def troubled_run():
    """Real ids and clauses, on two GPUs and the simulator, with every outcome and an unfinished case."""

    def record(case, outcome, device="cuda:0", **fields):
        return Record(case, device, outcome, layer=case.split(":")[0], **fields)

    both = failing("Linear:fused:flags-flag:frozen-weight", device="cuda:0", expected=["entry 1"])
    both.clauses.append("MG-1")
    both.findings += failing(both.case, "MG-1", "weight.main_grad", "was overwritten, as in GRAD-2").findings
    known = failing("Linear:delay-each", "MG-1", "weight.main_grad", device="cuda:0", expected=["entry 1"])
    known.outcome = "known"
    raised = failing("Linear:frozen-bias", device="cuda:0")
    raised.outcome, raised.message = "error", "KeyError: 'bias'"
    raised.clauses.append("RUN-1")
    records = [
        both,
        known,
        raised,
        failing("Linear:dtype-fp16:rows-7:frozen-weight+bias", device="cuda:0"),
        failing("GroupedLinear:splits-4+0+8:frozen-weight", device="cuda:0"),
        failing("GroupedLinear:dtype-fp32:frozen-weight", device="cuda:0"),
        dropped_tail(LONG_ID, device="cuda:1"),
        passing("Linear", "cuda:0", checked={"VAL-1": 0.3, "VAL-2": 0.6}),
        passing("Linear", "cuda:1", checked={"VAL-1": 0.5, "VAL-2": 0.999}),
        passing("Linear:rows-9", "cuda:0", checked={"VAL-1": 0.1, "GRAD-1": None}),
        *(passing(f"{layer}:dtype-fp16", "cuda:0") for layer in CLASSES[:8]),
        passing("RMSNorm", "sim:sm_80"),
        record("Linear:rows-0", "crash", "cuda:1", message="the worker died of SIGSEGV"),
        record("Linear:rows-4096", "timeout", "sim:sm_80", message="no result after 300 s", simulated=True),
        record("Linear:hook:recipe-delayed", "unsupported", message="the subject has no autocast"),
        record(
            "Linear:rows-9:keep_input",
            "unsupported",
            message="NotImplementedError: save_original_input",
            lacks=["keep_input"],
            reduced="Linear:rows-9",
        ),
        record("Linear:stream-foreign", "skipped", message="needs a second visible GPU"),
    ]
    for one in records:
        one.size = read_id(one.case).size
    gpus = [DeviceInfo(name, False, "NVIDIA H100") for name in ("cuda:0", "cuda:1")]
    return make_run(
        records,
        clauses=EVERY_CLAUSE,
        devices=[*gpus, DeviceInfo("sim:sm_80", True)],
        expectations=[Expected("entry 1", "MG-1", "Delayed gradients overwrite")],
        planned=[*((one.case, one.device) for one in records), ("LayerNorm:rows-3", "cuda:1")],
        reduced=["Linear:rows-9"],
    )
