"""A portal on Debian's real Slurm. Only the GPUs are made up."""

from contextlib import contextmanager

import pytest

from tests.support import slurm as support
from tests.support.paths import BIN
from tests.support.site import Site
from tests.support.waiting import wait_for

NODES = (support.Node("gpu1", "a100"), support.Node("gpu2", "v100"), support.Node("gpu3", "a100"))
ENDED = ("succeeded", "failed", "cancelled")


class Yard:
    """A site and its cluster, driven through REST."""

    def __init__(self, site, slurm):
        self.site, self.slurm, self.work = site, slurm, slurm.work

    def post(self, command=None, **spec):
        spec = {"workdir": str(self.work), **({"command": command} if command else {}), **spec}
        return self.site.rest("POST", "jobs/", "user", json=spec)

    def submit(self, command=None, **spec):
        answer = self.post(command, **spec)
        assert answer.status_code == 201, answer.text
        return answer.json()["id"]

    def job(self, number):
        return self.site.rest("GET", f"jobs/{number}/", "user").json()

    def until(self, number, *states, says="", within_s=90):
        seen = {}

        def is_there():
            seen.update(self.job(number))
            assert seen["state"] in states or seen["state"] not in ENDED, seen
            return seen["state"] in states and says in seen["reason"]["text"]

        try:
            wait_for(is_there, within_s)
        except AssertionError as error:
            queue = self.slurm.run("squeue", "--states=all", check=False)
            raise AssertionError(
                f"{seen['state']}: {seen['reason']}\n{self.log(number)}\n{queue}"
            ) from error
        return seen

    def log(self, number, **which):
        return self.site.rest("GET", f"jobs/{number}/log/", "user", params=which).text

    def cancel(self, number):
        assert self.site.rest("POST", f"jobs/{number}/cancel/", "user").is_success

    def nodes(self):
        return {node["name"]: node for node in self.site.rest("GET", "nodes/").json()["results"]}

    def queue(self, layout="%i", *flags):
        return self.slurm.run("squeue", "--noheader", f"--format={layout}", *flags).splitlines()

    def clear(self):
        for job in self.site.rest("GET", "jobs/", "user").json()["results"]:
            if job["state"] not in ENDED:
                self.cancel(job["id"])
                self.until(job["id"], *ENDED)
        self.slurm.run("scancel", "--user=root")
        wait_for(lambda: not self.queue())


@contextmanager
def started(folder, *flags, nodes=NODES, **cluster):
    with (
        support.Cluster(nodes, **cluster) as slurm,
        Site(folder, PATH=f"{BIN}:{slurm.env['PATH']}") as site,
    ):
        yield Yard(site.up(*flags), slurm)


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    if not support.is_installed():
        pytest.skip("needs Slurm")
    with started(tmp_path_factory.mktemp("yard"), "--slurm", "--start-at-once") as yard:
        yield yard


@pytest.fixture
def yard(_shared):
    yield _shared
    _shared.clear()


def placement(job):
    return {each["node"]: each["gpus"] for each in job["attempts"][-1]["placement"]}
