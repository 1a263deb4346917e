import os
import signal

import psutil

from agents.node import workers
from agents.supervisor import processes
from tests.agents.conftest import Node
from tests.support.waiting import is_alive, wait_for


def test_jobs_outlive_the_spawner_and_the_next_gets_a_new_one(node, tmp_path):
    key = node.start(f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; exit 3")
    wait_for(lambda: node.report(key).started_at)
    os.kill(spawner := workers._spawner._pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(spawner))
    assert node.run("ls /proc/$$/fd; true")[1].split() == ["0", "1", "2"]
    (tmp_path / "go").touch()
    assert node.ended(key).exit_code == 3


def test_a_supervisor_is_known_by_its_folder_however_long(node, tmp_path):
    (deep := tmp_path.joinpath(*["d" * 200] * 2)).mkdir(parents=True)
    for each in (node, Node(deep / "workers")):
        key = each.start("sleep 600")
        wait_for(lambda each=each, key=key: each.report(key).started_at)
        (job,) = psutil.Process(each.supervisor(key)).children()
        assert processes.worker_of(job.pid, each.folder)
        each.stop(key)
        assert each.ended(key).cause == "stopped"
