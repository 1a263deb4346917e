"""Container runtimes. All but Docker run as the job's owner, among the job's own processes."""

from agents.runtimes.apptainer import Apptainer
from agents.runtimes.base import Runtime
from agents.runtimes.podman import Podman

RUNTIMES: dict[str, type[Runtime]] = {"apptainer": Apptainer, "podman": Podman}
