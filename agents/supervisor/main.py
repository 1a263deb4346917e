"""One small process for each worker. It outlives the agent and records the exit itself.

It uses the standard library alone, and imports all of its code before the job starts: an upgrade
may replace the files while the job runs.
"""

from __future__ import annotations

import os
import re
import select
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from agents.protocol.masking import Masker
from agents.protocol.worker import EXITS, GPU_MEMORY_MESSAGES, Cause, KeptBy
from agents.slurm_commands import job
from agents.supervisor import (
    leases,
    processes,
    scopes,
    secret_values,
    slurm_script,
    temporary_files,
)
from agents.supervisor.cgroups import Cgroup
from agents.supervisor.journal import (
    LaunchError,
    Order,
    Record,
    Status,
    current_boot_id,
    open_fifo,
    wake_up,
)
from agents.supervisor.launch import collect_outputs, launch, start_removing_container, start_shell
from agents.supervisor.log_buffer import RETRY_S, LogBuffer
from agents.supervisor.runtimes.base import ENTERED
from agents.supervisor.runtimes.engine import Container
from agents.supervisor.shell_socket import ShellSocket
from agents.supervisor.signals import Signals
from agents.supervisor.warner import Warner

FLUSH_S = 0.5  # after a normal exit, for the likes of `> >(tee log)` to finish
KILL_EVERY_S = 0.05
OVER_SHARE_GRACE_S = 1.0  # its neighbours may need that memory at any moment
REQUEUE_POLL_S = 0.5
REMOVE_WITHIN_S = 30
METER_EVERY_S = 4
TAIL_BYTES = 16_384


def main() -> None:
    supervise(int(sys.argv[-2]), Path(sys.argv[-1]))


def supervise(lock: int, folder: Path) -> None:
    os.set_inheritable(lock, False)  # the lock says that we live, so the job must not hold it
    record = Record(folder)
    order = record.order()
    if not order or not record.mark_started(current_boot_id()):
        return
    try:
        Cgroup(record.key, order.cgroup_parents).start_scope(os.getpid())
    except OSError as error:
        record.write_status(Status(ended_at=time.time(), cause="launch_error", detail=str(error)))
        return
    if order.is_leased:
        leases.start_guard(record, order, lock)
    if order.account and not order.uses_docker:
        in_use = folder, order.scratch, order.workdir
        temporary_files.make_shared_memory_private(order.memory_mib, in_use)
    Supervisor(record, secret_values.added_to(order)).run()


def _as_exit_code(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


class Supervisor:
    def __init__(self, record: Record, order: Order) -> None:
        self._record, self._order = record, order
        self._cgroup = Cgroup(record.key, order.cgroup_parents)
        self._status = Status()
        self._pid = self._output = -1
        self._wait_status: int | None = None
        self._log_buffer, self._tail = LogBuffer(record.log, order.log_cap_bytes), b""
        self._masker = Masker.of_environment(order.env)
        self._told_to_leave = False
        self._warner = Warner(order, self._pids, self._main_pids)
        self._signals = Signals(order, self._pids, self._main_pids)
        self._control = open_fifo(record.control)
        self._shells = ShellSocket(partial(start_shell, order, self._cgroup, record))
        self._metered_at = 0.0
        self._docker = Container(record, order) if order.uses_docker else None
        self._docker_ran_out_of_memory = False

    def run(self) -> None:
        self._listen()
        if self._start():
            self._watch()
            self._shells.close()
            self._end_every_process()
            self._drain()
            self._log(self._warner.trainers.advice(self._tail))
            if self._order.is_leased:
                with suppress(OSError):
                    self._record.cleared.touch()
            self._remove_container()
            self._collect()
        self._finish()

    def _listen(self) -> None:
        processes.become_subreaper()
        signal.set_wakeup_fd(self._control, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, scopes.STOP_SIGNAL):
            signal.signal(number, self._on_term)

    def _on_term(self, *_: object) -> None:
        self._told_to_leave = True

    def _start(self) -> bool:
        order = self._order
        if self._record.stop_requested() or self._record.warning_requested_s():
            self._status = Status(cause="stopped")
            return False
        if self._lease_left_s() <= 0:
            self._status = Status(cause="lease")
            return False
        try:
            self._cgroup.create(order.cpus, order.memory_mib, order.hidden_minors, order.cpuset)
            kept_by = self._limit_share()
            started_at = time.time()
            self._pid, self._output = launch(order, self._cgroup, self._record)
        except (LaunchError, OSError) as error:
            self._status = Status(cause="launch_error", detail=str(error))
            return False
        temporary_files.keep_from_ageing(order.container.get("holder", order.scratch))
        self._shells.open(self._record.folder)
        self._save(Status(started_at, time_limit_s=order.time_limit_s, share_kept_by=kept_by))
        return True

    def _limit_share(self) -> KeptBy:
        if not self._order.gpu_memory_mib:
            return ""
        command = self._order.gpu_limit_command
        return "driver" if command and self._cgroup.limit_gpu_memory(command) else "watchdog"

    def _watch(self) -> None:
        """Until the command exits or must stop."""
        began, warner = time.monotonic(), self._warner
        cause: Cause | None = None
        while cause is None:
            self._reap()
            self._meter()
            self._signals.deliver(self._record.terms().signals)
            deadline = began + self._time_limit_s()
            warn_at = warner.due_at(deadline)
            if self._told_to_leave:
                cause = "lost"
            elif (lease_s := self._lease_left_s()) <= 0 and self._wait_status != 0:
                cause = "lease"
            elif self._asks_to_be_requeued() or self._signals.is_requeued:
                cause = "requeue"
            elif warner.trainers.have_saved() or self._wait_status is not None:
                cause = self._why_it_left(deadline)
            elif self._is_over_share() or self._record.stop_requested():
                cause = "gpu_memory" if self._is_over_share() else "stopped"
            elif time.monotonic() >= deadline:
                cause = "time_limit"
                warner.let_save(self._order.save_s)
            elif seconds := self._record.warning_requested_s():
                cause = "stopped"
                warner.warn_of_preemption(seconds, deadline)
            elif time.monotonic() >= warn_at:
                warner.warn_of_limit(deadline)
            else:
                look_s = REQUEUE_POLL_S if self._order.batch or warner.has_warned else 5
                self._pump(min(min(deadline, warn_at) - time.monotonic(), look_s, lease_s))
        over_mib = self._record.over_share_mib() if cause == "gpu_memory" else None
        detail = {
            "lost": "The node shut down, or the job's supervisor was told to.",
            "requeue": "It was requeued with scontrol." * self._signals.is_requeued,
        }.get(cause, "")
        self._status = replace(self._status, ending_at=time.time(), cause=cause, detail=detail)
        self._status = replace(self._status, over_share_mib=over_mib)

    def _why_it_left(self, deadline: float) -> Cause:
        if self._warner.trainers.have_saved():
            return "time_limit"
        return "warned" if self._warner.explains_exit(deadline) else "exit"

    def _time_limit_s(self) -> float:
        extended_s = self._record.terms().time_limit_s
        if extended_s and extended_s != self._status.time_limit_s:
            self._warner.take_back()
            self._save(replace(self._status, time_limit_s=extended_s))
        return self._status.time_limit_s or float("inf")

    def _lease_left_s(self) -> float:
        return self._record.lease_left_s() if self._order.is_leased else float("inf")

    def _meter(self) -> None:
        if self._order.meters_cpu and time.monotonic() >= self._metered_at + METER_EVERY_S:
            self._metered_at = time.monotonic()
            with suppress(OSError):
                self._record.cpu.write_text(f"{processes.cpu_s(self._pids()):.2f}\n")

    def _asks_to_be_requeued(self) -> bool:
        asked = Path(self._order.scratch, job.REQUEUE_FILE)
        return bool(self._order.batch.get("may_requeue")) and os.path.lexists(asked)

    def _end_every_process(self) -> None:
        """TERM, a grace period, then KILL until nothing is left. The portal sets the deadline."""
        if self._status.cause == "lease":  # another attempt may soon start, so there is no grace
            self._kill_after(0)
            return
        if self._status.cause == "requeue":  # time to leave by itself, but not the whole warning's
            self._warner.until = time.monotonic() + REQUEUE_POLL_S
            if self._signals.is_requeued or self._warner.trainers.are_at_work():  # not saved yet
                self._warner.let_save(self._order.save_s)
        while self._warner.is_saving() and not self._is_hurried():
            if self._gone_within(0.2):
                return
        if self._gone_within(FLUSH_S if self._status.cause in EXITS else 0):
            return
        self._save(replace(self._status, exit_code=self._exit_code()))
        for number in (signal.SIGTERM, signal.SIGCONT):
            pids = self._pids()  # srun would pass it on to tasks that get it from us anyway
            sruns = processes.named(pids, job.SRUN) if self._order.batch else set()
            processes.signal_all(pids - sruns, number)
        grace_until = time.monotonic() + self._order.grace_s
        while (left_s := grace_until - time.monotonic()) > OVER_SHARE_GRACE_S:
            if self._is_over_share() or self._gone_within(min(left_s, 0.2)):
                break
        self._kill_after(min(left_s, OVER_SHARE_GRACE_S))

    def _kill_after(self, wait_s: float) -> None:
        pause_s = KILL_EVERY_S
        while not self._gone_within(wait_s):
            self._cgroup.kill()
            processes.signal_all(self._pids() | self._own_pids(), signal.SIGKILL)
            wait_s = pause_s = min(pause_s * 1.2, 5)

    def _is_hurried(self) -> bool:
        return self._told_to_leave or self._record.stop_requested() or self._is_over_share()

    def _is_over_share(self) -> bool:
        return bool(self._order.gpu_memory_mib and self._record.over_share_mib())

    def _pids(self) -> set[int]:
        """The job's. Docker's client is spared once there are some, as it carries their output."""
        return (self._docker and self._docker.pids()) or self._own_pids()

    def _main_pids(self) -> set[int]:
        return self._docker.main_pids() if self._docker else {self._pid}

    def _own_pids(self) -> set[int]:
        return processes.descendants(os.getpid()) | self._cgroup.pids()

    def _gone_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._reap() or self._cgroup.pids() or (self._docker and self._docker.pids()):
            if time.monotonic() >= deadline:
                return False
            self._pump(min(deadline - time.monotonic(), 0.2))
        return True

    def _reap(self) -> bool:
        """Collect exited children; whether any are left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._pid and self._wait_status is None:
                self._wait_status = status
            elif self._docker:
                self._docker.hang_up(pid)
            self._shells.exited(pid, _as_exit_code(status))

    def _pump(self, timeout_s: float, is_last: bool = False) -> bool:
        """Wait for output, a signal or the agent; whether there was output."""
        if not self._log_buffer.flush():
            timeout_s = min(timeout_s, RETRY_S)
        # Without room it stays in the pipe, and the job pauses at its next write.
        has_room = self._log_buffer.has_room(
            is_ending=bool(self._status.cause or self._warner.has_warned)
        )
        reads = self._output >= 0 and (has_room or is_last)
        sources = [self._control, *self._shells.sources()] + [self._output] * reads
        ready = select.select(sources, [], [], max(timeout_s, 0))[0]
        self._shells.serve(ready)
        if self._control in ready:
            os.read(self._control, 4096)
        if self._output not in ready:
            return False
        data = os.read(self._output, 1 << 20)
        if not data:
            os.close(self._output)
            self._output = -1
        self._log(self._masker.feed(data))
        return bool(data)

    def _log(self, data: bytes) -> None:
        self._log_buffer.add(data)
        self._tail = (self._tail + data)[-TAIL_BYTES:]

    def _remove_container(self) -> None:
        if self._docker:
            self._save(replace(self._status, exit_code=self._exit_code()))
            self._docker_ran_out_of_memory = self._docker.ran_out_of_memory()
            while not self._docker.remove():  # until then the GPUs are not free
                if self._told_to_leave:
                    sys.exit()  # the agent goes on trying
                self._pump(1)
        has_any = self._order.container or slurm_script.has_left_containers(self._order)
        if self._docker or not has_any:
            return
        with suppress(OSError):
            pid, deadline = (
                start_removing_container(self._order, self._record),
                time.monotonic() + REMOVE_WITHIN_S,
            )
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                self._pump(0.2)
        self._kill_after(0)

    def _container_failure(self) -> str:
        """What the runtime said, if it gave up before the command could start."""
        order = self._order
        has_exited = order.container and self._status.cause == "exit" and self._wait_status
        if not has_exited or os.path.lexists(Path(order.scratch, ENTERED)):
            return ""
        said = re.sub(r"\x1b\[[0-9;]*m|\x00", "", self._tail.decode(errors="replace"))
        return f"Its container did not start. {' '.join(said.strip().splitlines()[-3:])[-1500:]}"

    def _collect(self) -> None:
        if self._order.outputs:
            remarks, left_in = collect_outputs(self._order, self._record)
            self._status = replace(self._status, files_remarks=remarks, files_left_in=left_in)
            self._log(f"\n[gpuyard: {remarks}]\n".encode() if remarks else b"")

    def _drain(self) -> None:
        while self._pump(0, is_last=True):
            pass
        self._log(self._masker.rest())

    def _exit_code(self) -> int | None:
        return None if self._wait_status is None else _as_exit_code(self._wait_status)

    def _cause(self) -> Cause | None:
        if self._status.cause == "time_limit" and self._asks_to_be_requeued():
            return "requeue"  # from its handler of TERM
        if self._status.cause not in EXITS or not self._wait_status:
            return self._status.cause
        if self._cgroup.ran_out_of_memory() or self._docker_ran_out_of_memory:
            return "host_memory"
        if any(message in self._tail for message in GPU_MEMORY_MESSAGES):
            return "gpu_memory"
        if self._status.cause == "warned":
            return "warned"
        return "signal" if os.WIFSIGNALED(self._wait_status) else "exit"

    def _finish(self) -> None:
        ended = replace(
            self._status, ended_at=time.time(), cause=self._cause(), exit_code=self._exit_code()
        )
        if failure := self._container_failure():
            ended = replace(ended, cause="launch_error", exit_code=None, detail=failure)
        self._cgroup.remove()
        self._wait_for_the_disk(ended)
        with suppress(OSError):
            self._record.log.sync()
            self._record.outputs.sync()
        while not self._save(ended) and self._record.folder.exists():
            time.sleep(1)

    def _wait_for_the_disk(self, ended: Status) -> None:
        """An ended job's log is complete, so its end is told only after its last byte."""
        if not self._log_buffer.flush():
            self._save(replace(ended, ended_at=None))
        while (
            not self._log_buffer.flush()
            and self._record.folder.exists()
            and not self._told_to_leave
        ):
            time.sleep(RETRY_S)

    def _save(self, status: Status) -> bool:
        self._status = status
        try:
            self._record.write_status(status)
        except OSError:
            return False
        wake_up(self._record.agent_wake)
        return True
