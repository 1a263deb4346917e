import os
import signal
import sys

import psutil
import pytest

from agents.protocol.messages import Assignment, GpuProcess, Sample
from tests.agents.conftest import launch
from tests.support.waiting import is_alive, wait_for

KEY = "a" * 32
# A child in a session of its own, and a double fork. Both ignore TERM and drop our variables.
ESCAPES = """
stubborn='trap "" TERM; echo $$; while :; do sleep 1; done'
env -i setsid bash -c "$stubborn" &
( env -i setsid bash -c "$stubborn" & )
"""


def printed_pids(node, key, count):
    wait_for(lambda: len(node.output(key).split()) >= count)
    return [int(word) for word in node.output(key).split()[:count]]


@pytest.mark.parametrize(
    ("command", "cause", "code"),
    [
        ("true", "exit", 0),
        ("exit 3", "exit", 3),
        ("kill -SEGV $$", "signal", 139),
        ("echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1", "gpu_memory", 1),
        ("echo 'CUDA out of memory; trying a smaller batch'", "exit", 0),
        ("kill 0", "signal", 143),
    ],
)
def test_an_exit_is_recorded_with_its_cause(node, command, cause, code):
    report, _ = node.run(command)
    assert (report.cause, report.exit_code) == (cause, code)


def test_the_time_limit_holds_with_no_agent_or_portal(node):
    report, output = node.run("trap 'echo saving; exit 0' TERM; sleep 99 & wait", time_limit_s=1)
    assert (report.cause, output) == ("time_limit", "saving\n")


def test_a_job_gets_a_clean_environment_and_nothing_of_the_agents(node, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "secret")
    _, output = node.run(
        "env; cat; echo fds $(ls /proc/self/fd); grep SigIgn /proc/self/status", env={"A": "$b 'c'"}
    )
    assert "secret" not in output
    lines = output.splitlines()
    assert {"A=$b 'c'", "CUDA_VISIBLE_DEVICES=", "GPUYARD_JOB_ID=7", "fds 0 1 2 3"} <= set(lines)
    assert int(lines[-1].split()[1], 16) & 0x7FFFFFFF == 0, "no signal is left ignored"


def test_a_script_runs_under_its_own_interpreter_with_its_arguments(node):
    script = f"#!{sys.executable}\nimport sys; print(sys.argv[1:])"
    assert node.run(script=script, args=("a b", "$HOME"))[1] == "['a b', '$HOME']\n"


def test_a_missing_working_folder_is_made(node, tmp_path):
    assert node.run("pwd", workdir=str(tmp_path / "new/deep"))[1].strip() == str(
        tmp_path / "new/deep"
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"command": "true", "workdir": "/dev/null/x"},
            "Cannot use the working folder /dev/null/x",
        ),
        ({"script": "#!/no/such/shell\n"}, "Cannot run /no/such/shell"),
        ({"command": "true", "gpus": ("GPU-gone",)}, "GPU-gone does not answer"),
    ],
)
def test_a_launch_error_names_its_cause(node, changes, words):
    report, _ = node.run(**changes)
    assert (report.cause, report.exit_code, report.started_at) == ("launch_error", None, None)
    assert words in report.detail


def test_a_stop_ends_the_whole_tree_with_term_then_kill(node):
    key = node.start(ESCAPES + "trap 'echo term; exit 9' TERM; echo $$; sleep 99 & wait")
    pids = printed_pids(node, key, 3)
    node.stop(key)
    report = node.ended(key)
    assert (report.cause, report.exit_code) == ("stopped", 9)
    assert b"term" in node.output(key)
    assert not any(map(is_alive, pids))


def test_a_normal_exit_leaves_nothing_behind_either(node, tmp_path):
    key = node.start(ESCAPES + f"until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    pids = printed_pids(node, key, 2)
    (tmp_path / "go").touch()
    assert (node.ended(key).cause, node.ended(key).exit_code) == ("exit", 0)
    assert not any(map(is_alive, pids))


def test_a_worker_starts_once_however_often_it_is_asked_for(node, tmp_path):
    wish = Assignment(key=KEY, launch=launch(command=f"echo ran >> {tmp_path}/ledger"))
    for _ in range(3):
        node.want(wish)
        node.restart()
    node.ended(KEY)
    node.want(wish)
    assert (tmp_path / "ledger").read_text() == "ran\n"


def test_a_restarted_agent_adopts_its_workers_and_absence_kills_nothing(node, tmp_path):
    key = node.start(f"echo $$; until [ -e {tmp_path}/go ]; do sleep 0.05; done; exit 5")
    printed_pids(node, key, 1)
    node.restart()
    node.want(forget=(key,))
    (tmp_path / "go").touch()
    assert node.ended(key).exit_code == 5


def test_a_worker_stopped_before_its_start_never_runs(node, tmp_path):
    wish = launch(command=f"touch {tmp_path}/ran")
    node.want(Assignment(key=KEY, launch=wish, stop=True))
    node.want(Assignment(key=KEY, launch=wish))
    assert (node.ended(KEY).cause, (tmp_path / "ran").exists()) == ("stopped", False)


def test_a_killed_supervisors_job_is_killed_before_it_is_reported_lost(node):
    key = node.start("echo $$; sleep 99; true")
    (pid,) = printed_pids(node, key, 1)
    os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
    assert node.ended(key).cause == "lost"
    assert not is_alive(pid)


def test_a_new_boot_proves_a_worker_dead(node):
    (node.folder / KEY).mkdir()
    (node.folder / KEY / "started").write_text("an earlier boot")
    (node.folder / KEY / "status.json").write_text("\0\0\0")  # as a power cut can leave it
    node.restart()
    assert (node.ended(KEY).cause, node.ended(KEY).detail) == ("lost", "The node rebooted.")


def test_a_worker_that_the_journal_has_lost_is_not_started_again(node):
    node.want(Assignment(key=KEY))
    assert node.ended(KEY).cause == "lost"


def test_a_process_on_a_gpu_is_an_outsider_unless_a_job_started_it(node):
    key = node.start("(setsid sleep 99 & echo $!); sleep 99")
    pids = int(wait_for(lambda: node.output(key))), os.getpid(), 2**22
    sample = Sample(processes=tuple(GpuProcess(pid=pid) for pid in pids))
    marked = node.owners().with_outsiders_marked(sample).processes
    assert [process.is_outside for process in marked] == [False, True, False]
