"""`up --demo`: three teams that keep a simulated cluster busy with real, small jobs."""

import logging
import random
import sys
import time
from pathlib import Path

from django.core.management import CommandError
from django.db import Error as DatabaseError
from django.db import close_old_connections
from rest_framework.serializers import ValidationError

from portal.cluster.models import Node
from portal.jobs import services as jobs
from portal.jobs.models import Job, State
from portal.people import services as accounts
from portal.people.models import Team, User

logger = logging.getLogger(__name__)

CLUSTER = Path(__file__).with_name("cluster.toml")
TEAMS: dict[str, dict[str, float]] = {
    "language": {"weight": 2, "guaranteed_gpus": 12},
    "vision": {"guaranteed_gpus": 6, "max_gpus": 20},
    "robotics": {"max_gpus": 8},
}
WORKLOADS: dict[str, list[dict[str, object]]] = {
    "language": [
        {"name": "pretrain", "gpus": 8, "gpu_types": ["h100", "a100"]},
        {"name": "finetune", "gpus": 4, "min_gpu_memory_gib": 40},
        {"name": "evaluate", "gpus": 1, "gpu_types": ["a100", "v100"]},
        {"name": "serve", "shared_gpu_memory_gib": 10, "gpu_types": ["v100"]},
    ],
    "vision": [
        {"name": "segment", "gpus": 2},
        {"name": "diffusion", "gpus": 4, "nodes": 2, "gpu_types": ["a100"]},
        {"name": "ablation", "gpus": 1, "interruptible": True},
        {"name": "notebook", "gpus": 0.25},
        {"name": "debug", "gpus": 0.5},
    ],
    "robotics": [
        {"name": "rollouts", "gpus": 1, "gpu_types": ["rtx-4090"], "cpus": 12},
        {"name": "policy", "gpus": 2, "gpu_types": ["rtx-4090", "v100"]},
        {"name": "replay", "gpus": 0.25, "gpu_types": ["rtx-4090"]},
    ],
}


def set_up() -> list[User]:
    if Node.objects.filter(simulated=False, retired_at=None).exclude(last_seen_at=None).exists():
        raise CommandError(
            "This portal has real nodes. Give the demo a GPUYARD_DATA_DIR of its own."
        )
    users = []
    for name, rules in TEAMS.items():
        team, _ = Team.objects.get_or_create(name=name, defaults=rules)
        for username in (f"{name}-1", f"{name}-2"):
            user = User.objects.filter(username=username).first() or User(username=username)
            users.append(accounts.save_user(user, [team]))
    return users


def feed(users: list[User]) -> None:
    """Each user submits again as soon as none of their jobs waits."""
    script = f"#!{sys.executable} -S\n{Path(__file__).with_name('train.py').read_text()}"
    while True:
        try:
            user = random.choice(users)
            waiting = Job.objects.filter(state=State.QUEUED, owner=user)
            for job in waiting.filter(reason_code="admins_only"):  # it would block them for good
                jobs.cancel(job, user)
            if waiting.exists():
                time.sleep(0.5)
            else:
                _submit(user, script)
        except (ValidationError, DatabaseError) as error:  # an admin may have lowered a cap
            logger.warning("A demo job was refused: %s", error)
            close_old_connections()
            time.sleep(2)
        time.sleep(0.2)


def _submit(user: User, script: str) -> None:
    workload = random.choice(WORKLOADS[user.username.partition("-")[0]])
    learning_rate = 6.0 if random.random() < 0.08 else 0.1
    args = [str(random.randint(40, 240)), str(learning_rate)]
    more = {"workload": workload["name"], "time_limit_s": 600, "share_with_team": True}
    jobs.submit(user, {**workload, "script": script, "args": args, **more}, trusted=True)
