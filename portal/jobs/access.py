"""Who may do what with a job. Every member sees that it exists and what it holds."""

from portal.accounts.models import User
from portal.jobs.models import Job

PRIVATE = "This job's command and output are private. Its owner can share them with its team."
NOT_YOURS = "Only the job's owner or an admin may do this."
OWNER_ONLY = "Only the job's owner may do this."


def owns(user: User, job: Job) -> bool:
    return job.owner_id == user.pk


def may_cancel(user: User, job: Job) -> bool:
    return owns(user, job) or user.is_admin


def may_look_inside(user: User, job: Job) -> bool:
    """Its command, environment and output."""
    shared = job.share_with_team and any(team.pk == job.team_id for team in user.own_teams)
    return shared or may_cancel(user, job)
