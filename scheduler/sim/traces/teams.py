"""Teams for a replay: the portal's answer to `GET teams/`, or just its list."""

import json

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, ValidationError

from scheduler.model import Team
from scheduler.sim.traces.table import TraceError, decode

# The portal lists these too. Any other unknown key is taken for a misspelling.
NOT_REPLAYED = {"members", "leads", "directory_groups", "held_gpus", "warnings"}
NOT_REPLAYED |= {"max_time_limit_s", "max_queued_jobs", "monthly_budget"}


class _Listed(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    name: str
    weight: PositiveFloat = 1.0
    guaranteed_gpus: NonNegativeInt = 0
    guaranteed_by_type: dict[str, NonNegativeInt] = {}
    max_gpus: NonNegativeInt | None = None
    max_by_type: dict[str, NonNegativeInt] = {}


def read_teams(data: bytes) -> dict[str, Team]:
    try:
        document = json.loads(decode(data))
    except (json.JSONDecodeError, RecursionError) as error:
        raise TraceError(f"not valid JSON: {error}") from None
    listed = document.get("results") if isinstance(document, dict) else document
    if not isinstance(listed, list):
        raise TraceError('expected a list of teams, like [{"name": "vision", "weight": 2}]')
    if isinstance(document, dict) and document.get("next"):
        raise TraceError("this is only the first page of teams; ask with a larger page_size")
    teams = {}
    for number, entry in enumerate(listed, 1):
        if isinstance(entry, dict):
            entry = {key: value for key, value in entry.items() if key not in NOT_REPLAYED}
        try:
            team = _Listed.model_validate(entry)
        except ValidationError as error:
            first = error.errors()[0]
            where = ", ".join(map(str, (f"team {number}", *first["loc"])))
            raise TraceError(f"{where}: {first['msg']}") from None
        by_type = {kind.lower(): gpus for kind, gpus in team.guaranteed_by_type.items()}
        caps = {kind.lower(): gpus for kind, gpus in team.max_by_type.items()}
        teams[team.name] = Team(team.weight, team.guaranteed_gpus, team.max_gpus, by_type, caps)
    return teams
