"""The pytest plugin of the controlling process: starts workers, times cases, and accounts for deaths."""

import contextlib
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import execnet
import pytest
from xdist.workermanage import WorkerController

from conformance.errors import UsageError, shadowing_hint
from conformance.plain_data import from_plain, to_plain
from conformance.process.ending import Ending
from conformance.runner import settings as defaults
from conformance.runner.handle import LOST, AnySupervisor, RemoteSupervisor, gist, hand_over, supervise
from conformance.runner.hosts import PYTEST_ENVIRONMENT
from conformance.runner.planning import Phase, Slot
from conformance.runner.probe import Probe
from conformance.runner.recorder import Recorder
from conformance.runner.scheduler import DeviceScheduling
from conformance.runner.settings import Settings
from conformance.runner.worker import Job
from conformance.runs.records import Record

_FAILED_STARTS = 3  # in a row, before a slot is given up

# pytest's own plugins that would print, write to the disk, capture output or keep something per item.
_UNWANTED_PLUGINS = (
    "terminal cacheprovider stepwise capture logging warnings faulthandler tmpdir junitxml "
    "unraisableexception threadexception subtests debugging doctest"
)


@dataclass
class _Worker:
    slot: Slot
    process: AnySupervisor
    deadline: float | None
    running: int | None = None  # the item's index
    case: str = ""  # the item's own, or a trial in the search for its reduced case
    overdue: tuple[int | None, str] | None = None  # those two, when the worker was killed for its time


class Controller:
    """Runs one phase. This machine's `probe` becomes one of its workers, or is ended."""

    def __init__(
        self,
        phase: Phase,
        settings: Settings,
        recorder: Recorder,
        warn: Callable[[str], None],
        probe: Probe | None,
    ) -> None:
        self._phase, self._settings, self._recorder, self._warn = phase, settings, recorder, warn
        self._probe = probe
        self._stopped_by: BaseException | None = None
        self._scheduler = DeviceScheduling(phase.items)
        self._workers: dict[WorkerController, _Worker] = {}
        self._processes: list[AnySupervisor] = []
        self._failed_starts: Counter[Slot] = Counter()
        self._finished = threading.Event()

    def run(self) -> None:
        """An interrupt, or an error in the recorder, is raised once the workers are gone."""
        slots = self._phase.slots
        arguments = ["-c", os.devnull, "--rootdir", os.sep, "--noconftest", "--assert=plain", "--dist=load"]
        arguments += ["-p", "xdist.plugin", "-p", "conformance.runner.worker"]
        arguments += [f"-pno:{name}" for name in _UNWANTED_PLUGINS.split()]
        arguments += [f"--px={host.gateway}" for host in {slot.host for slot in slots} if host.name]
        arguments += [f"--tx={slot.host.worker_spec}//slot={number}" for number, slot in enumerate(slots)]
        with pytest.MonkeyPatch.context() as patch:
            for name, value in PYTEST_ENVIRONMENT.items():
                patch.setenv(name, value)
            status = pytest.main(arguments, plugins=[self])
        if isinstance(self._stopped_by, (*LOST, execnet.HostNotFound)):
            raise UsageError(f"cannot start a worker: {gist(self._stopped_by)}; --resume runs the rest")
        if self._stopped_by:
            raise self._stopped_by
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            raise UsageError(f"pytest could not run the cases (its exit status was {int(status)})")

    def pytest_xdist_make_scheduler(self) -> Any:
        return self._scheduler

    def pytest_sessionstart(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def pytest_xdist_setupnodes(self, config: pytest.Config, specs: Sequence[execnet.XSpec]) -> None:
        if self._probe is None:
            return
        distributor: Any = config.pluginmanager.getplugin("dsession")
        for slot, spec in zip(self._phase.slots, specs, strict=True):
            if not slot.host.name and self._probe.can_work_on(slot.gpus, self._settings):
                hand_over(self._probe.gateway, distributor.nodemanager.group, spec)
                return
        self._probe.process.end()

    def pytest_configure_node(self, node: WorkerController) -> None:
        spec = node.gateway.spec
        slot = self._phase.slots[int(spec.slot)]
        if self._probe and node.gateway is self._probe.gateway:
            process = self._probe.process
        else:
            process = supervise(node.gateway, node.nodemanager.group[spec.via] if spec.via else None)
        self._processes.append(process)
        self._workers[node] = _Worker(slot, process, time.monotonic() + self._settings.start_seconds)
        self._scheduler.pin(node, slot.devices)
        # xdist replaces every worker that dies. One that has nothing to do is spared importing torch.
        wanted = self._failed_starts[slot] < _FAILED_STARTS and self._scheduler.has_work(slot.devices)
        items = self._phase.items if wanted else []
        job = Job(
            defaults.BACKEND,
            self._settings.subject,
            items,
            slot.devices[0],
            slot.gpus,
            bool(self._settings.require),
            self._phase.reduces,
            sorted(self._recorder.fatal_trials),
        )
        node.workerinput["conformance"] = json.dumps(to_plain(job))
        # xdist would give any popen worker this process's import path, even one on another host.
        spec.popen = None

    def pytest_xdist_node_collection_finished(self, node: WorkerController, ids: Sequence[str]) -> None:
        self._workers[node].deadline = None

    def pytest_runtest_logstart(self, nodeid: str, location: tuple[str, None, str]) -> None:
        worker = self._workers[self._scheduler.holder(int(nodeid))]
        worker.running, worker.case = int(nodeid), location[2]
        worker.deadline = time.monotonic() + self._settings.case_seconds

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._settle(report.node, int(report.nodeid), report.location[2], _record_of(report))

    def _settle(self, node: WorkerController, index: int, case: str, record: Record) -> None:
        """A trial's record means that it has ended its worker. The item then goes back into its queue."""
        worker = self._workers[node]
        worker.running = worker.deadline = None
        self._failed_starts[worker.slot] = 0
        planned, record.device = self._phase.items[index]
        record.case = case
        if case == planned:
            self._scheduler.settle(node, index)
            self._recorder.add(record)
        else:
            self._recorder.add_fatal_trial(record)

    def _watch(self) -> None:
        while not self._finished.wait(0.1):
            for worker in list(self._workers.values()):
                doing, deadline = (worker.running, worker.case), worker.deadline
                if deadline is not None and time.monotonic() > deadline:
                    worker.overdue, worker.deadline = doing, None
                    worker.process.end("hung")

    def pytest_testnodedown(self, node: WorkerController, error: object) -> None:
        worker = self._workers[node]
        if error:
            self._account_for_death(node, worker)
        del self._workers[node]

    def _account_for_death(self, node: WorkerController, worker: _Worker) -> None:
        ending, spec = worker.process.end("dead"), node.gateway.spec
        host_lost = isinstance(worker.process, RemoteSupervisor) and worker.process.host_lost
        last_output = f"the last {ending.cause}: {''.join(ending.log_tail[-1:])}{shadowing_hint()}"
        spec.popen = True  # the replacement is made from this spec
        if worker.running is None:
            self._failed_starts[worker.slot] += 1
        elif not host_lost and worker.overdue in (None, (worker.running, worker.case)):
            self._settle(node, worker.running, worker.case, self._record_of_death(worker, ending))
        self._scheduler.release(node)
        if host_lost:
            spec.via = None  # xdist insists on a replacement, so it gets an idle one here
            self._give_up(worker.slot, f"the connection to {worker.slot.host.name} was lost")
        elif self._failed_starts[worker.slot] == _FAILED_STARTS:
            self._give_up(worker.slot, f"{_FAILED_STARTS} workers failed to start; {last_output}")
        elif self._failed_starts[worker.slot] > _FAILED_STARTS:
            raise UsageError(f"workers cannot start; {last_output}")

    def _record_of_death(self, worker: _Worker, ending: Ending) -> Record:
        if worker.overdue is None:
            return Record("", "", "crash", message=ending.exit_report(f"the worker {ending.cause}"))
        limit = self._settings.case_seconds
        report = ending.exit_report(f"no result after {limit:g} s (see --timeout)")
        return Record("", "", "timeout", message=report, seconds=limit)

    def _give_up(self, slot: Slot, reason: str) -> None:
        self._failed_starts[slot] = _FAILED_STARTS
        self._warn(f"gave up a worker for {', '.join(slot.devices)}: {reason}")
        # A worker that has been told to finish will not come back for these items.
        serving = [w.slot for node, w in self._workers.items() if not node.shutting_down]
        served = {d for s in serving if self._failed_starts[s] < _FAILED_STARTS for d in s.devices}
        for device in set(slot.devices) - served:
            self._scheduler.abandon(device)

    def pytest_keyboard_interrupt(self) -> None:
        self._stopped_by = KeyboardInterrupt()

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        self._stopped_by = self._stopped_by or excinfo.value
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._finished.set()
        for worker in self._workers.values():
            worker.process.end()
        for process in self._processes:
            if isinstance(process, RemoteSupervisor):
                process.end()  # while its host is still connected
        try:
            self._save_reports_in_flight(session)
            return (yield)  # xdist lets the workers that finished exit by themselves
        finally:
            for process in self._processes:
                process.end()

    def _save_reports_in_flight(self, session: pytest.Session) -> None:
        distributor: Any = session.config.pluginmanager.getplugin("dsession")
        while not distributor.queue.empty():
            event, details = distributor.queue.get()
            if event == "testreport":
                with contextlib.suppress(UsageError):  # the run is ending already, with its own reason
                    report = details["rep"]
                    self._settle(details["node"], int(report.nodeid), report.location[2], _record_of(report))


def _record_of(report: pytest.TestReport) -> Record:
    return from_plain(Record, json.loads(str(dict(report.user_properties)["record"])))
