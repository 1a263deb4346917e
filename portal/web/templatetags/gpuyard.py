from collections import Counter
from datetime import datetime, timedelta
from typing import Any

from django import template
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html, format_html_join

from gpuyard.units import format_duration, format_roughly, format_wait
from portal.jobs import external_jobs, interactive, sweeps
from portal.jobs.fields import Resources
from portal.jobs.models import ENDED, Job
from scheduler import wording
from scheduler.gpu_shares import as_gpus

register = template.Library()

UNKNOWN = "\N{EN DASH}"
CAUSES = {
    "paused": "Paused",
    "policy_order": "Not its turn",
    "booked_soon": "Booked soon",
    "short_of_cpus": "Short of CPUs",
    "short_of_memory": "Short of RAM",
    "scattered": "Scattered",
    "too_small": "Too small",
    "other_team": "Another team's",
    "not_shared": "Never shared",
    "over_quota": "Over quota",
    "admins_only": "Admins only",
    "wrong_type": "Wrong type",
    "reserved": "Kept for a job",
}
SPEED_SOURCES = {
    "report": "its reports",
    "output": "its output",
    "run_time": "past runs",
    "scaled": "other runs, scaled",
    "prior": "a guess",
}


@register.filter
def when(moment: datetime | None) -> str:
    """The browser rewrites it in the reader's zone."""
    if moment is None:
        return UNKNOWN
    return format_html(
        '<time datetime="{}">{}</time>', moment.isoformat(), f"{moment:%b %d, %Y, %H:%M:%S %Z}"
    )


@register.filter
def duration(span: timedelta | float | None) -> str:
    if span is None:
        return UNKNOWN
    return format_duration(span.total_seconds() if isinstance(span, timedelta) else span, parts=2)


@register.filter
def roughly(seconds: float) -> str:
    return format_roughly(seconds)


@register.filter
def since(moment: datetime) -> str:
    return duration(timezone.now() - moment)


@register.filter
def from_now(moment: datetime) -> str:
    return format_wait((moment - timezone.now()).total_seconds())


@register.filter
def in_gpus(thousandths: int) -> int | float:
    return as_gpus(thousandths)


@register.filter
def memory(mib: float | None) -> str:
    return UNKNOWN if mib is None else wording.memory(mib)


@register.filter
def reading(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


@register.filter
def asks_for(resources: Resources) -> str:
    if resources.share_memory_mib:
        card = f"one {wording.either(resources.gpu_types)}" if resources.gpu_types else "a GPU"
        return f"{wording.memory(resources.share_memory_mib)} of {card}"
    counts = str(resources.gpus) if resources.share else " or ".join(map(str, resources.gpu_counts))
    if counts == "0":
        return "CPU only"
    noun = "GPU" if resources.gpu_counts == (1,) else "GPUs"
    what = (
        f"\N{MULTIPLICATION SIGN} {wording.either(resources.gpu_types)}"
        if resources.gpu_types
        else noun
    )
    return f"{counts} {what}" + (
        f" on {resources.nodes} nodes" if (resources.nodes or 1) > 1 else ""
    )


@register.filter
def cause(code: str) -> str:
    return CAUSES[code]


@register.filter
def speed_source(code: str) -> str:
    return SPEED_SOURCES[code]


@register.filter
def significant(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


@register.filter
def amount(number: float | None) -> str:
    return UNKNOWN if number is None else f"{number:,.2f}"


@register.filter
def get(mapping: Any, key: object) -> Any:
    return mapping[key]


@register.simple_tag
def badge(state: str) -> str:
    """The style sheet adds a shape, so that colour is never the only sign."""
    return format_html('<span class="badge {}">{}</span>', state, str(state).replace("_", " "))


@register.simple_tag
def task_bar(tally: Counter[str]) -> str:
    total, ended = tally.total(), sum(tally[state] for state in ENDED)
    order = ("succeeded", "failed", "cancelled", "running", "starting", "stopping", "queued")
    parts = format_html_join(
        "", '<i class="{}" data-sizes="flex:{}"></i>', ((s, tally[s]) for s in order if tally[s])
    )
    return format_html(
        '<span class="task-bar" role="img" aria-label="{0}" title="{0}">{1}</span> '
        '<span class="small nowrap">{2} of {3} done</span>',
        *(sweeps.summary(tally), parts, f"{ended:,}", f"{total:,}"),
    )


@register.filter
def pairs(mapping: dict[str, Any]) -> list[tuple[str, Any]]:
    """`.items` in a template would find a user's key of that name first."""
    return sorted(mapping.items())


@register.simple_tag(takes_context=True)
def nav_link(context: template.RequestContext, name: str, label: str, *also: str) -> str:
    """`also` are other first parts of a path that belong to it."""
    url, here = reverse(name), context.request.path
    current = here.split("/")[1] in (url.split("/")[1], *also)
    return format_html(
        '<a href="{}" aria-current="{}">{}</a>', url, "page" if current else "false", label
    )


register.filter("external_job", external_jobs.of)


@register.filter
def tool_title(job: Job) -> str:
    return interactive.title_of(job.resources.web_tool or "")
