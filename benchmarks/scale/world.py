"""The made-up cluster, its people and their jobs. Everything grows with the number of nodes."""

import random
from typing import Any

from pydantic import BaseModel

from agents.node.devices.simulated import SimulatedBackend
from agents.protocol.messages import FEATURES, Inventory

TYPES = ("a100", "a100", "h100", "v100")
NODES_A_RACK = 20
LEAST_NODES = NODES_A_RACK * len(TYPES)
MEAN_RUN_S = 1350  # so 1,000 nodes end about two jobs a second
QUEUED_A_NODE, FINISHED_A_NODE, NODES_A_BROWSER, NODES_A_USER, USERS_A_TEAM = 10, 1000, 10, 5, 10
WORKLOADS_A_USER = 10


class Person(BaseModel):
    name: str
    token: str
    session: str


class Keys(BaseModel):
    """What seeding hands to those who play the agents and the people. The first is an admin."""

    nodes: list[str]
    people: list[Person]


def node_name(number: int) -> str:
    return f"n{number}"


def backend(number: int) -> SimulatedBackend:
    kind = TYPES[number // NODES_A_RACK % len(TYPES)]
    return SimulatedBackend(node_name(number), kind, 8 if number % 2 else 4, 80 << 10)


def inventory(number: int) -> Inventory:
    return Inventory(
        address=f"192.0.2.{number % 250}",
        hostname=node_name(number),
        account="lab",
        is_root=False,
        cpus=128,
        memory_mib=1 << 20,
        simulated=True,
        enforced=(),
        devices=backend(number).read({}).devices,
        features=FEATURES,
    )


def submission(chance: random.Random) -> dict[str, Any]:
    workload = chance.randrange(WORKLOADS_A_USER)
    return {
        "name": f"train-{workload}",
        "command": f"python train.py --model {workload}",
        "gpus": chance.choices((0.25, 0.5, 1, 2, 4, 8, 16), (8, 7, 40, 20, 15, 9, 1))[0],
        "gpu_types": chance.choices([[], *([kind] for kind in TYPES)], (4, 1, 1, 1, 1))[0],
        "time_limit_s": chance.choice((None, 4 * 3600, 86400)),
        "resumable": chance.random() < 0.3,
    }
