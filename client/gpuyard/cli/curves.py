"""The commands that show a job's curves and a sweep's results."""

from collections.abc import Sequence
from typing import Any

import click

from gpuyard.cli.common import job_argument, json_option, show
from gpuyard.client import Client
from gpuyard.console import echo, table

LEVELS = "▁▂▃▄▅▆▇█"
SKETCH_WIDTH = 24
MOST_COLUMNS = 5
NO_NUMBERS = "No numbers yet. They come from gpuyard.report(), tqdm, Lightning or Transformers."


@click.command()
@job_argument
@json_option
def metrics(job_id: int, as_json: bool) -> None:
    """Show a job's loss and other numbers. With --json, every point of their curves."""
    job = Client().job(job_id)
    if job.is_sweep:
        answer = job.results()
        return show(as_json, answer, lambda: _print_results(answer, limit=20))
    curves = job.metrics()
    return show(as_json, curves, lambda: _print_curves(curves))


@click.command()
@job_argument
@click.option("--metric", metavar="NAME", help="Which result decides. Default: a guess.")
@click.option("--better", type=click.Choice(("lower", "higher")), help="Default: a guess.")
@click.option("--value", type=click.Choice(("last", "best")), help="Of each curve.  [last]")
@click.option("--sort", metavar="NAME", help="A column, or -NAME to reverse. Default: best first.")
@click.option("-n", "--limit", type=click.IntRange(min=1), default=20, help="Rows shown.  [20]")
@json_option
def results(job_id: int, limit: int, as_json: bool, **choices: str | None) -> None:
    """Compare a sweep's tasks: their grid values and results, the best first."""
    answer = Client().job(job_id).results(**choices)
    show(as_json, answer, lambda: _print_results(answer, limit))


def _print_curves(curves: dict[str, list[list[Any]]]) -> None:
    rows = []
    for name, points in curves.items():
        numbers = [value for _, value in points if value is not None]
        extremes = min(numbers, default=None), max(numbers, default=None)
        step, last = points[-1]
        rows.append((name, f"{step:,}", *map(_number, (last, *extremes)), _sketch(numbers)))
    if rows:
        table(("NAME", "STEP", "LAST", "LOWEST", "HIGHEST", "CURVE"), rows)
    else:
        echo(NO_NUMBERS)


def _sketch(numbers: Sequence[float]) -> str:
    width = min(len(numbers), SKETCH_WIDTH)
    parts = (
        numbers[n * len(numbers) // width : (n + 1) * len(numbers) // width] for n in range(width)
    )
    middles = [sorted(part)[len(part) // 2] / 2 for part in parts]  # halved, so no span overflows
    low, high = min(middles, default=0), max(middles, default=0)
    return "".join(LEVELS[round(7 * ((middle - low) / (high - low or 1)))] for middle in middles)


def _print_results(answer: dict[str, Any], limit: int) -> None:
    metric, best, tasks = answer["metric"], answer["best"], answer["tasks"]
    shown = list(dict.fromkeys([metric, *answer["metrics"]]))[:MOST_COLUMNS] if metric else []
    rows = (
        (
            *(task["task_index"], task["id"], task["state"], *task["parameters"].values()),
            *(_number(task["results"][name]) if name in task["results"] else "" for name in shown),
            "best" if task == best else "diverged" * task["diverged"],
        )
        for task in tasks[:limit]
    )
    table(("TASK", "JOB", "STATE", *answer["parameters"], *shown, ""), rows)
    if tasks[limit:]:
        echo(f"And {len(tasks) - limit:,} more.")
    if best:
        way = "lowest" if answer["better"] == "lower" else "highest"
        echo(f"Task {best['task_index']} has the {way} {answer['value']} value of {metric}.")
    elif not metric:
        echo(NO_NUMBERS)


def _number(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.6g}"
