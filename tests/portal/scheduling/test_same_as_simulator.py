from dataclasses import replace
from datetime import timedelta

from django.utils import timezone

from portal.backends.agent import session
from portal.jobs import services as jobs
from portal.scheduling import snapshot
from scheduler.model import Request
from scheduler.sim.engine import simulate
from scheduler.sim.model import Rules, Trace, TraceJob
from scheduler.speeds import Measurement, Speeds, Tier

# Arrival, owner, GPUs, seconds and more. Nothing is known of a job beforehand, as in a new portal.
TRACE = [
    (0, "outsider", 4, 900, {"interruptible": True}),
    (20, "outsider", 2, 700, {"interruptible": True}),
    (40, "admin", 1, 530, {}),
    (100, "owner", 4, 410, {}),
    (130, "admin", 4, 220, {"time_limit_s": 800}),
    (160, "teammate", 1, 170, {"time_limit_s": 200}),
    (190, "admin", 2, 310, {"distributed": True}),
    (250, "outsider", 1, 90, {}),
    (255, "owner", 0.5, 600, {}),
    (260, "teammate", 0.25, 350, {}),
    (265, "outsider", 0.25, 400, {"interruptible": True}),
    (270, "owner", 0.3, 120, {}),
]
STEP_S = 5


def request(gpus, distributed):
    return (
        Request((gpus,), distributed=distributed)
        if gpus >= 1
        else Request(share=round(gpus * 1000))
    )


def simulated(lab, empty):
    same_everywhere = Speeds(
        Measurement(kind, gpus, 1, tier)
        for kind in ("a100", "v100")
        for gpus in (1, 2, 4)
        for tier in Tier
    )
    trace = [
        TraceJob(
            *(number, at, request(gpus, more.get("distributed", False))),
            *(same_everywhere, seconds, str(number), getattr(lab, user).own_teams[0].name, user),
            time_limit_s=more.get("time_limit_s"),
            interruptible=more.get("interruptible", False),
        )
        for number, (at, user, gpus, seconds, more) in enumerate(TRACE)
    ]
    rules = Rules(restart_cost_s=0)
    policy = replace(snapshot.policy(), restart_cost_s=0)
    result = simulate(empty.nodes, Trace(tuple(trace), teams=empty.teams), policy, rules)
    return [
        [(attempt.start_s, attempt.placement, attempt.share) for attempt in job.attempts]
        for job in result.jobs
    ]


def live(lab, agents, monkeypatch):
    began = timezone.now().replace(microsecond=0)
    submitted, attempts = [], [[] for _ in TRACE]
    for at in range(0, 3000, STEP_S):
        monkeypatch.setattr(timezone, "now", lambda at=at: began + timedelta(seconds=at))
        session.note_heartbeats({agent.session.node_id for agent in agents.values()})
        for arrival, user, gpus, _, more in TRACE:
            if arrival == at:
                fields = {"command": f"job {len(submitted)}", "gpus": gpus, **more}
                submitted.append(jobs.submit(getattr(lab, user), fields))
        lab.tick(*submitted)
        while any(
            step(job, at, TRACE[n][3], attempts[n], agents) for n, job in enumerate(submitted)
        ):
            lab.tick(*submitted)
        if len(submitted) == len(TRACE) and all(job.has_ended for job in submitted):
            break
    return attempts


def step(job, at, seconds, attempts, agents):
    """Play its agents. True if there was anything to do."""
    is_over = job.state == "running" and at >= attempts[-1][0] + seconds
    if job.state not in ("starting", "stopping") and not is_over:
        return False
    state, workers = job.state, job.attempts.last().workers.all()
    if state == "starting":
        placement = tuple((worker.node.name, worker.claims.count()) for worker in workers)
        attempts.append((at, placement, workers[0].claims.first().share))
    for agent in (agents[worker.node.name] for worker in workers):
        agent.start(job) if state == "starting" else agent.end(
            job, cause="exit" if is_over else "stopped"
        )
    return True


def test_a_trace_gets_the_same_placements_in_the_simulator_and_the_portal(lab, monkeypatch):
    agents = {name: lab.agent(name, 4, name) for name in ("a100", "v100")}
    lab.api(lab.admin).patch("/api/v1/teams/vision/", {"guaranteed_gpus": 4}, format="json")
    expected = simulated(lab, snapshot.current())
    assert any(len(attempts) > 1 for attempts in expected), "the trace should include a preemption"
    assert live(lab, agents, monkeypatch) == expected
