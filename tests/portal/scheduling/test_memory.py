import json

from portal.scheduling.models import SchedulerMemory
from scheduler.model import Memory, Placement, Reservation, Slot

# As it was stored before GPUs could be shared.
WITHOUT_SHARES = {
    "promises": [
        {"job": 1, "slots": [{"node": "a", "gpus": ["g"], "cpus": 2, "memory_mib": 1024}]}
    ],
    "reservations": [
        {
            "job": 2,
            "slots": [{"node": "a", "gpus": ["g"], "cpus": 2, "memory_mib": 1024}],
            "after": [3],
            "made_at": 5.0,
        }
    ],
    "declined_at": {},
    "waits_s": {},
    "balanced_for": 0,
    "balanced_at": 0.0,
    "balance_at": None,
    "balancings": 0,
    "time_shares": None,
}


def test_promises_and_reservations_stored_without_shares_are_of_whole_gpus(db):
    SchedulerMemory.objects.create(pk=1, stored=json.dumps(WITHOUT_SHARES))
    slots = (Slot("a", ("g",), 2, 1024, share=1000),)
    assert SchedulerMemory.read() == Memory(
        (Placement(1, slots),), (Reservation(2, slots, (3,), 5),)
    )


def test_a_promised_share_keeps_its_size_and_its_team(db):
    memory = Memory((Placement(1, (Slot("a", ("g",), 2, 1024, 250, "vision"),)),))
    SchedulerMemory.write(memory, 0, 0)
    assert SchedulerMemory.read() == memory
