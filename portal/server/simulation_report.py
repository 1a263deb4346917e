"""A simulation's results for people: a table, and one HTML file that needs no network."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from statistics import fmean
from typing import Any

from django.template.loader import render_to_string
from plotly.offline import get_plotlyjs

from scheduler import wording
from scheduler.sim import metrics
from scheduler.sim.metrics import Summary
from scheduler.sim.model import JobResult, Moment, Result, Rules

POINTS = 300  # of a line, however long the trace
TEAMS_DRAWN = 9
TEAMS_LISTED = 50
OTHERS = "(other teams)"
COLOURS = (
    *("#3b6fe0", "#e08a1e", "#1f9d6b", "#d6455d", "#9059d9"),
    *("#1ba3b8", "#9c7a4a", "#d667b5", "#8fa31e", "#8a93a5"),
)
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot", "2px,6px")

Chart = dict[str, Any]


def span(seconds: float) -> str:
    for unit, size, below in (("s", 1, 120), ("min", 60, 7200), ("h", 3600, 100 * 3600)):
        if seconds < below:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 86400:,.1f} d"


FIGURES: dict[str, Callable[[Summary], str]] = {
    "Jobs": lambda s: f"{s.jobs:,}",
    "Skipped": lambda s: f"{s.skipped:,}",
    "Avg JCT": lambda s: span(s.avg_jct_s),
    "p99 JCT": lambda s: span(s.p99_jct_s),
    "Makespan": lambda s: span(s.makespan_s),
    "Avg wait": lambda s: span(s.avg_wait_s),
    "Longest wait": lambda s: span(s.max_wait_s),
    "Worst slowdown": lambda s: f"{s.max_slowdown:,.2f}",
    "Worst latency ratio": lambda s: f"{s.max_latency_ratio:,.2f}",
    "Avg fragments": lambda s: f"{s.avg_fragments:,.2f}",
    "Utilization": lambda s: f"{s.utilization:.1%}",
    "Restarts": lambda s: f"{s.restarts:,}",
}


def as_html(results: Sequence[Result], rules: Rules, trace: str, cluster: str) -> str:
    summaries = [metrics.summarise(result) for result in results]
    teams = _teams_by_gpu_time(results[0])
    clock = Clock(max(map(metrics.end_s, results)))
    charts = [
        _distribution("Completion time", "hours", results, lambda job: metrics.jct_s(job) / 3600),
        _distribution("Slowdown", "times its time alone", results, metrics.slowdown),
        _over_time("GPUs held", results, clock, lambda now: sum(now.held_by_team.values())),
        _over_time("Jobs waiting", results, clock, lambda now: now.waiting_jobs),
    ]
    for result in results if len(teams) > 1 else ():
        charts += [
            _by_team("GPUs held", result, teams, clock, lambda now: now.held_by_team),
            _by_team("GPUs waited for", result, teams, clock, lambda now: now.waiting_by_team),
        ]
    context = {
        "trace": trace,
        "cluster": cluster,
        "gpus": wording.count(results[0].gpus, "GPU"),
        "rules": rules,
        "figures": list(FIGURES),
        "policies": [(s.policy, [show(s) for show in FIGURES.values()]) for s in summaries],
        "teams": _team_rows(results, teams[:TEAMS_LISTED]) if len(teams) > 1 else [],
        "teams_left_out": len(teams[TEAMS_LISTED:]),
        "charts": charts,
        "plotly": get_plotlyjs(),
    }
    return render_to_string("simulation.html", context)


class Clock:
    """The time axis that all charts share, in POINTS equal steps."""

    def __init__(self, end_s: float) -> None:
        self.step_s = (end_s or 1) / POINTS
        self.unit, unit_s = ("days", 86400) if end_s > 100 * 3600 else ("hours", 3600)
        self.ticks = [_short((index + 0.5) * self.step_s / unit_s) for index in range(POINTS)]

    def averages(self, result: Result, value: Callable[[Moment], float]) -> list[float]:
        """Over each step. Sampling instead would miss what is shorter than a step."""
        totals = [0.0] * POINTS
        for now, span_s in metrics.spans(result):
            start, end = now.at_s / self.step_s, (now.at_s + span_s) / self.step_s
            level = value(now)
            for index in range(int(start), min(int(end) + 1, POINTS)):
                totals[index] += level * (min(end, index + 1) - max(start, index))
        return [_short(total) for total in totals]


def _distribution(
    title: str, unit: str, results: Sequence[Result], value: Callable[[JobResult], float]
) -> Chart:
    lines = []
    for number, result in enumerate(results):
        values = sorted(map(value, result.jobs))
        count = min(len(values), POINTS)
        percents = [100 * step / count for step in range(1, count + 1)]
        x = [_short(metrics.percentile(values, percent)) for percent in percents]
        lines.append(_line(number, result.policy, x, list(map(_short, percents))))
    return {"title": title, "x": unit, "y": "% of jobs at or below", "log": True, "lines": lines}


def _over_time(
    title: str, results: Sequence[Result], clock: Clock, value: Callable[[Moment], float]
) -> Chart:
    lines = [
        _line(number, result.policy, clock.ticks, clock.averages(result, value))
        for number, result in enumerate(results)
    ]
    return {"title": title, "x": clock.unit, "y": title.split()[0], "lines": lines}


def _by_team(
    title: str,
    result: Result,
    teams: Sequence[str],
    clock: Clock,
    gpus: Callable[[Moment], Mapping[str, float]],
) -> Chart:
    def band(number: int, name: str, members: set[str]) -> Chart:
        y = clock.averages(
            result, lambda now: sum(count for team, count in gpus(now).items() if team in members)
        )
        style = {"color": COLOURS[number], "width": 0.5}
        return _line(number, name, clock.ticks, y) | {"stackgroup": "teams", "line": style}

    lines = [band(number, team, {team}) for number, team in enumerate(teams[:TEAMS_DRAWN])]
    if others := set(teams[TEAMS_DRAWN:]):
        lines.append(band(TEAMS_DRAWN, OTHERS, others))
    title = f"{title} by team: {result.policy}"
    return {"title": title, "x": clock.unit, "y": "GPUs", "lines": lines}


def _line(number: int, name: str, x: list[float], y: list[float]) -> Chart:
    style = {"color": COLOURS[number], "dash": DASHES[number % len(DASHES)], "width": 2}
    # Plotly reads a name as markup.
    return {"name": escape(name, quote=False), "x": x, "y": y, "mode": "lines", "line": style}


def _teams_by_gpu_time(result: Result) -> list[str]:
    jobs = _by_teams(result.jobs)
    return sorted(jobs, key=lambda team: (-sum(map(metrics.gpu_seconds, jobs[team])), team))


def _team_rows(results: Sequence[Result], teams: Sequence[str]) -> list[tuple[str, int, list[str]]]:
    grouped = [_by_teams(result.jobs) for result in results]
    return [
        (
            team,
            len(grouped[0][team]),
            [
                span(fmean(map(metrics.wait_s, jobs[team]))) if jobs[team] else ""
                for jobs in grouped
            ],
        )
        for team in teams
    ]


def _by_teams(jobs: Iterable[JobResult]) -> dict[str, list[JobResult]]:
    grouped = defaultdict(list)
    for each in jobs:
        grouped[each.job.team].append(each)
    return grouped


def _short(value: float) -> float:
    return float(f"{value:.5g}")
