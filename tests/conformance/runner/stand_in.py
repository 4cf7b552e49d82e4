"""A backend without torch, so that a test of scheduling can afford many workers.

The crashes and hangs are real. A "subject" is a JSON file that says what each case does:

    {"cases": {"<id>": "segfault"}, "on": "<only on this device>", "gpus": 2, "start": "exit"}

A case is unsupported if its id has one of the parts that "lacks" lists.

Run this module as a program to get the `conformance` command on this backend.
"""

import ctypes
import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

from conformance.runs.records import Finding, Record
from conformance.runs.results import DeviceInfo


def describe(name, devices):
    from conformance.runner.probe import Description

    script = json.loads(Path(name).read_text())
    if script.get("import") == "segfault":
        ctypes.string_at(0)
    names = devices or [f"cuda:{i}" for i in range(script.get("gpus", 0))] or ["sim:sm_80", "sim:sm_90a"]
    infos = [DeviceInfo(n, n.startswith("sim"), "GPU" if n.startswith("cuda") else n) for n in names]
    versions = {"stand-in": script.get("version", "1")}
    os.environ["DESCRIBED_ON"] = os.environ.get("CONFORMANCE_DEVICE", "no device")
    return Description("", script.get("claims", []), infos, versions, 2, script.get("gpus", 0))


class LoadedSubject:
    def __init__(self, subject, device, trace_clauses):
        self.script = json.loads(Path(subject).read_text())
        self.visible = os.environ["CUDA_VISIBLE_DEVICES"]
        self.diary = Path(subject).with_suffix(".diary")
        self.poisoned = False
        if self.script.get("start") == "exit" and self.concerned():
            raise RuntimeError("the driver is gone")

    def concerned(self):
        return self.script.get("on") in (None, os.environ["CONFORMANCE_DEVICE"])

    def note(self, **entry):
        with self.diary.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def run(self, case, device):
        label = os.environ["CONFORMANCE_DEVICE"]
        self.note(
            case=case,
            device=label,
            local=device,
            pid=os.getpid(),
            visible=self.visible,
            parent=os.getppid(),
            probed=os.environ.get("DESCRIBED_ON"),
        )
        if lacking := [part for part in case.split(":") if part in self.script.get("lacks", [])]:
            return Record(case, device, "unsupported", message=f"no {lacking[0]}"), True
        act = self.script.get("cases", {}).get(case, "pass") if self.concerned() else "pass"
        record = Record(case, device, "pass", checked={"RUN-1": None, "MG-1": 0.5, "MG-2": None}, digest=case)
        print("chatter of", case)
        if act == "poison" or self.poisoned:
            self.poisoned = True
            return Record(case, device, "error", ["RUN-1"], message="CUDA error"), False
        if act == "segfault":
            if not os.fork():  # as a data loader does
                time.sleep(600)
            ctypes.string_at(0)
        elif act == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif act == "exit":
            os._exit(3)
        elif act == "interrupt":
            raise KeyboardInterrupt
        elif act == "hang":
            self.note(child=subprocess.Popen(["sleep", "600"]).pid)
            hang_holding_the_gil()
        elif act == "flood":
            threading.Thread(target=print_for_ever).start()
            hang_on_a_lock()
        elif act == "breakpoint":
            breakpoint()
        elif act == "wait":
            while not self.diary.with_name("go").exists():
                time.sleep(0.02)
        elif act == "other bits":
            record.digest = "other"
        elif act.startswith("MG-"):
            record.outcome, record.clauses = "fail", act.split()
            text = self.script.get("message", "off by one")
            record.findings = [Finding(c, "state", 2, "weight.main_grad", text) for c in record.clauses]
        time.sleep(self.script.get("seconds", 0))
        return record, True

    attempt = run


def print_for_ever():
    while True:
        print("waiting for the barrier\n" * 1000)
        time.sleep(0.01)


def hang_on_a_lock():
    threading.Event().wait()


def hang_holding_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(600)


if __name__ == "__main__":
    from conformance.cli import main
    from conformance.runner import settings

    settings.BACKEND = "tests.conformance.runner.stand_in"
    main(prog_name="conformance")
