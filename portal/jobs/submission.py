"""From a submission to a job that is ready to store. The form, REST and templates all use it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from rest_framework.serializers import ValidationError

from portal.cluster import queries as inventory
from portal.cluster.models import Node
from portal.core.validation import messages
from portal.jobs import (
    access,
    admission,
    dependencies,
    gpu_shares,
    interactive,
    limits,
    saving,
    srun_lines,
    sweeps,
    variables,
)
from portal.jobs.environment import defaults, missing_tools
from portal.jobs.field_validation import validated
from portal.jobs.fields import FIELDS, Payload, Resources, stored_in
from portal.jobs.models import CodeSnapshot, Hold, Job
from portal.jobs.sbatch.merge import merged
from portal.jobs.sbatch.script import is_slurm_script
from portal.jobs.sbatch.translate import Translation, translate
from portal.jobs.secrets import for_jobs as secrets
from portal.people.models import Team, User


class ScriptError(ValidationError):
    """A refusal that still says what became of each directive."""

    def __init__(self, detail: Any, translation: Translation) -> None:
        super().__init__(detail)
        self.directives = translation.batch().directives


@dataclass(frozen=True)
class Checked:
    job: Job  # not saved, nor is its sweep
    warnings: list[str]


def check(
    user: User, data: object, edited: Job | None = None, nodes: list[Node] | None = None
) -> Checked:
    """Raises ValidationError if it is malformed, or could never run.

    `edited` is the job that it is to replace, which then does not count against the limits.
    A caller with many submissions reads the `nodes` once.
    """
    given, unset = _given_fields(data)
    secrets.drop_from_origin(given)
    gpu_shares.fill_in(given)
    interactive.fill_in(given)
    _check_what_to_run(given)
    if not is_slurm_script(given):
        return _checked_job(user, given, unset, None, edited, nodes)
    script = translate(user, given, sweeps.task_id)
    if refusals := script.directives.refusals:
        raise ScriptError({"script": refusals}, script)
    try:
        values = merged(validated(script.filled), given)
        return _checked_job(user, values, unset, script, edited, nodes)
    except ValidationError as error:
        raise ScriptError(_with_lines(error.detail, script), script) from None


def _checked_job(
    user: User,
    values: dict[str, Any],
    unset: list[str],
    script: Translation | None,
    edited: Job | None,
    nodes: list[Node] | None,
) -> Checked:
    origin = {} if script else variables.origin_to_store(values.get("origin", {}))
    inherited = script.batch_fields["inherited"] if script else origin.get("env", {})
    saved = defaults.Filled() if edited else defaults.filled(user, values, inherited)
    values = values | saved.values
    if script and "workdir" in saved.values:
        del script.fields["workdir"]  # so that a copy keeps the folder
    team = _team(user, values.get("team"))
    secrets.check(user, team, values)
    nodes = nodes or inventory.recent_nodes()
    resources = gpu_shares.checked(_resources(user, team, values, script, nodes), nodes)
    payload = Payload(
        **stored_in(Payload, values),
        stored_origin=origin,
        fallback_env=edited.payload.fallback_env if edited else saved.fallback_env,
    )
    job = Job(
        pk=edited.pk if edited else None,
        owner=user,
        team=team,
        given_name=values.get("name", ""),
        share_with_team=values.get("share_with_team", False),
        hold=Hold.HELD if values.get("held") else Hold.NONE,
        stored_resources=vars(resources),
        workload=payload.workload_key(user.pk),
        snapshot=_snapshot(user, payload),
        not_before=datetime.fromisoformat(resources.begin) if resources.begin else None,
    )
    sweeps.attach(job, values.get("array"), values.get("grid"))
    dependencies.check(job)
    if not edited or edited.team != team:
        limits.check_queue(job)
    interactive.check_limits(job)
    warnings = [
        *admission.check_fits(job, nodes),
        *gpu_shares.warnings(resources),
        *_likely_mistakes(values, unset),
        *saved.warnings,
    ]
    if script:
        warnings = [*script.directives.warnings, *srun_lines.warnings(values, nodes), *warnings]
        payload = replace(payload, stored_batch=vars(script.batch()))
    warnings += missing_tools.warnings(payload, resources, nodes)
    job.stored_payload = vars(replace(payload, warnings=warnings))
    return Checked(job, warnings)


def lacks_admin_scope(user: User) -> bool:
    """A job on the local agent has every right, so a token must not gain any through it."""
    return user.behind_limited_token and not user.is_admin


def _given_fields(data: object) -> tuple[dict[str, Any], list[str]]:
    """And the variables that were named without a value, as in a copy of someone else's job."""
    given = {k: v for k, v in validated(data).items() if v or not FIELDS[k].blank_is_absent}
    unset = [name for name, value in given.get("env", {}).items() if value is None]
    if unset:
        given["env"] = {name: value for name, value in given["env"].items() if value is not None}
    return given, unset


def _resources(
    user: User, team: Team, values: dict[str, Any], script: Translation | None, nodes: list[Node]
) -> Resources:
    has_own_limit = "time_limit_s" in values
    limits.apply_longest_run(values, user, team)
    _check_signal(values)
    saving.check(values)
    if values.get("resumable"):
        values["interruptible"] = True
    return Resources(
        **stored_in(Resources, values),
        features=admission.features_needed(values, script, nodes),
        whole_nodes=bool(script and script.whole_nodes),
        limit_is_default=not has_own_limit and "time_limit_s" in values,
    )


def _with_lines(detail: Any, script: Translation) -> dict[str, Any]:
    """An error in a field that a directive filled names that directive's line."""
    found = {}
    for name, problem in detail.items():
        directive = script.blamed_for(name)
        found[name] = (
            [directive.refuse(" ".join(messages(problem))).message] if directive else problem
        )
    return found


def _likely_mistakes(values: dict[str, Any], unset: list[str]) -> Iterator[str]:
    """What may not be meant as it is read."""
    env, grid = values.get("env", {}), values.get("grid") or {}
    if unset := sorted(name for name in unset if name not in env and name not in grid):
        yield f"It runs without {', '.join(unset[:20])}: no value was given."
    if both := [name for name in grid if name in env]:
        yield f"The grid's values of {', '.join(both[:20])} replace the one in the environment."
    for pattern in values.get("outputs", ()):
        if "," in pattern:
            yield f"The output {pattern[:80]!r} is taken as one name, with its comma."


def _check_what_to_run(values: dict[str, Any]) -> None:
    if bool(values.get("command")) == bool(values.get("script")):
        raise ValidationError({"command": ["Give a command or a script, and not both."]})
    if values.get("args") and not values.get("script"):
        text = "Arguments go with a script. Add them to the command instead."
        raise ValidationError({"args": [text]})
    if values.get("sbatch") is not None and not values.get("script"):
        raise ValidationError({"sbatch": ["These flags go with a script."]})


def _check_signal(values: dict[str, Any]) -> None:
    default = Resources()
    lead_s, limit_s = values.get("signal_lead_s", default.signal_lead_s), values.get("time_limit_s")
    has_lead = values.get("resumable") and lead_s != default.signal_lead_s
    if (values.get("signal") or has_lead) and limit_s and lead_s >= limit_s:
        text = f"The signal would come {lead_s:,} s before a time limit of only {limit_s:,} s."
        raise ValidationError({"signal_lead_s": [text]})
    need_a_signal = ("signal_target",) if has_lead else ("signal_lead_s", "signal_target")
    for name in () if values.get("signal") else need_a_signal:
        if values.get(name, getattr(default, name)) != getattr(default, name):
            raise ValidationError({"signal": [f"Name the signal that {name} is for."]})


def _snapshot(user: User, payload: Payload) -> CodeSnapshot | None:
    if not payload.snapshot:
        return None
    if payload.workdir:
        raise ValidationError({"workdir": ["A job with a snapshot runs in it. Leave this out."]})
    if snapshot := access.snapshots_open_to(user).filter(pk=payload.snapshot).first():
        return snapshot
    raise ValidationError(
        {"snapshot": ["There is no such snapshot, or no longer. Upload it anew."]}
    )


def _team(user: User, name: str | None) -> Team:
    if not name and user.own_teams:
        return user.own_teams[0]
    for team in Team.objects.filter(name=name) if user.is_admin else user.own_teams:
        if team.name == name:
            return team
    mine = ", ".join(team.name for team in user.own_teams)
    text = (
        f"You are in no team named {name}. Yours: {mine}."
        if mine
        else "You are in no team. Ask an admin."
    )
    raise ValidationError({"team": [text]})
