"""A node on the map: a tile for each GPU, and under them the same in words.

These are tags rather than templates, since a page draws hundreds and the socket sends them too.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

from django import template
from django.urls import reverse
from django.utils.html import format_html, format_html_join
from django.utils.safestring import mark_safe
from django.utils.text import Truncator

from portal.cluster.models import OutsideJob
from portal.reports.overview import GpuView, Holder, NodeView, Overview
from portal.web.templatetags.gpuyard import CAUSES, UNKNOWN
from scheduler.gpu_shares import as_gpus

register = template.Library()

# The causes of stranding that may keep a new job off too. The others concern only those that wait.
CAVEATS = {
    "paused": "scheduling is paused",
    "booked_soon": "booked soon",
    "short_of_cpus": "few CPUs are left",
    "short_of_memory": "little RAM is left",
    "admins_only": "only for admins",
    "reserved": "kept for a waiting job",
}
SIGNS = {"free": "free", "reserved": "◷", "drained": "⊘", "occupied": "!"}
NOTE_CHARACTERS = 80


class Drawing(NamedTuple):
    tiles: dict[str, str]  # by GPU, without their live values
    caption: str


# By reader. They go with the node's view, which a new one replaces when the node changes.
_drawings = WeakKeyDictionary[NodeView, dict[str, Drawing]]()


def drawing(node: NodeView, reader: str) -> Drawing:
    """All who hold nothing on the node share one."""
    reader = reader if any(_holds(reader, gpu) for gpu in node.gpus) else ""
    known = _drawings.setdefault(node, {})
    if reader not in known:
        tiles = {gpu.uuid: _any_tile(gpu, reader) for gpu in node.gpus}
        known[reader] = Drawing(tiles, _caption(node, reader))
    return known[reader]


@register.simple_tag
def gpu_tiles(node: NodeView, overview: Overview, reader: str) -> str:
    tiles = drawing(node, reader).tiles
    return mark_safe("".join(_with_load(tiles[g.uuid], overview.utilization(g)) for g in node.gpus))


def _any_tile(gpu: GpuView, reader: str) -> str:
    draw = _shared_tile if gpu.is_shared and not gpu.is_faulty else _tile
    return draw(gpu, reader if _holds(reader, gpu) else "")


def _with_load(tile: str, load: float | None) -> str:
    if load is None:
        return tile
    # Users' text has no bare quote or bracket left, so it cannot look like these.
    tile = tile.replace('"--load:0%"', f'"--load:{load:.0f}%"')
    return tile.replace(f'"utilization">{UNKNOWN}<', f'"utilization">{load:.0f}%<')


def _holds(reader: str, gpu: GpuView) -> bool:
    return any(holder.owner == reader for holder in gpu.holders)


def _what(gpu: GpuView) -> str:
    return f"{'MIG instance on ' * gpu.is_mig}GPU {gpu.index}, {gpu.type}"


def _who(holder: Holder) -> str:
    return f"#{holder.job} {holder.name}, {holder.owner} in {holder.team}"


def _who_outside(job: OutsideJob) -> str:
    return f"{job.scheduler}'s job {job.id} {job.name}, of {job.account or 'someone'}"


def _owner_outside(job: OutsideJob) -> str:
    return f"{job.account or 'someone'} in {job.scheduler}"


def _shared_tile(gpu: GpuView, reader: str) -> str:
    """Along its top lies a part for each job, as wide as its share, and then what is left."""
    said = [f"{as_gpus(holder.share)} held by {_who(holder)}" for holder in gpu.holders]
    parts = format_html_join(
        "",
        '<a class="{0}" href="{1}" data-sizes="flex:{2}" title="{3}" aria-label="{3}"></a>',
        (
            ("mine" * (holder.owner == reader), reverse("job", args=[holder.job]), holder.share, t)
            for holder, t in zip(gpu.holders, said, strict=True)
        ),
    )
    for direct in gpu.outside_jobs:
        said.append(f"{as_gpus(direct.share)} held by {_who_outside(direct)}")
        parts += format_html('<i class="direct" data-sizes="flex:{}"></i>', direct.share)
    if gpu.unclaimed:
        why = f" (stranded: {CAUSES[gpu.stranded.cause].lower()})" if gpu.stranded else ""
        said.append(_rest(gpu) + why)
        kind = "sliver" if gpu.stranded else "left" if gpu.free_share else "closed"
        parts += format_html('<i class="{}" data-sizes="flex:{}"></i>', kind, gpu.unclaimed)
    owners = [holder.owner for holder in gpu.holders]
    owners += [direct.account or direct.scheduler for direct in gpu.outside_jobs]
    first, others = reader or owners[0], len(set(owners)) - 1
    return format_html(
        '<div class="gpu held shared{}" data-key="{}" data-gpu="{}" data-index="{}" '
        'data-sizes="--load:0%" title="{}"><div class="parts">{}</div>'
        '<span>{}</span><b data-metric="utilization">{}</b></div>',
        " mine" * bool(reader),
        *(gpu.uuid, gpu.uuid, gpu.index),
        "\n".join([f"{_what(gpu)}: shared", *said]),
        *(parts, f"{first} +{others}" if others else first, UNKNOWN),
    )


def _rest(gpu: GpuView) -> str:
    return f"{as_gpus(gpu.unclaimed)} {'free' if gpu.free_share else 'closed to new jobs'}"


def _tile(gpu: GpuView, reader: str) -> str:
    what = _what(gpu)
    if gpu.holders and not gpu.is_faulty:
        holder = gpu.holders[0]
        return format_html(
            '<a class="gpu held{}" href="{}" data-key="{}" data-gpu="{}" data-index="{}" '
            'data-sizes="--load:0%" title="{}">'
            '<span>{}</span><b data-metric="utilization">{}</b></a>',
            " mine" * bool(reader),
            reverse("job", args=[holder.job]),
            *(gpu.uuid, gpu.uuid, gpu.index),
            f"{what}: held by {_who(holder)}",
            *(holder.owner, UNKNOWN),
        )
    if (direct := gpu.outside_job) and not gpu.is_faulty:
        return format_html(
            '<div class="gpu held direct" data-key="{}" data-gpu="{}" data-index="{}" '
            'data-sizes="--load:0%" title="{}">'
            '<span>{}</span><b data-metric="utilization">{}</b></div>',
            *(gpu.uuid, gpu.uuid, gpu.index),
            f"{what}: held by {_who_outside(direct)}",
            *(direct.account or direct.scheduler, UNKNOWN),
        )
    note = f"Stranded: {CAUSES[gpu.stranded.cause]}." if gpu.stranded else gpu.note
    return format_html(
        '<div class="gpu {}" data-key="{}" data-index="{}" title="{}">'
        "<span>{}</span><b>{}</b></div>",
        gpu.state + " stranded" * bool(gpu.stranded),
        *(gpu.uuid, gpu.index, f"{what}: {gpu.state}. {note}"),
        "" if gpu.state == "free" else gpu.state,
        SIGNS.get(gpu.state, "✕"),
    )


def caption_key(node: NodeView) -> str:
    return f"caption {node.name}"


@register.simple_tag
def node_caption(node: NodeView, reader: str) -> str:
    """Who holds which GPUs, and what is wrong with which. Tiles have no room for either."""
    return drawing(node, reader).caption


def _caption(node: NodeView, reader: str) -> str:
    whole = [gpu for gpu in node.gpus if not gpu.is_shared]
    shared = [_sharers(gpu, reader) for gpu in node.gpus if gpu.is_shared]
    lines = [*_holders(whole, reader), *shared, *_remarks(node.gpus, node.out_because)]
    items = format_html_join("", '<li class="{}"><i>{}</i> {}</li>', lines)
    return format_html('<ul class="caption" data-key="{}">{}</ul>', caption_key(node), items)


def _holders(gpus: Iterable[GpuView], reader: str) -> Iterable[tuple[str, str, str]]:
    held: dict[str, list[GpuView]] = defaultdict(list)
    for gpu in gpus:
        if gpu.holders:
            held[gpu.holders[0].owner].append(gpu)
        elif direct := gpu.outside_job:
            held[_owner_outside(direct)].append(gpu)
    for who, own in held.items():
        jobs = sorted({holder.job for gpu in own for holder in gpu.holders})
        name = f"{who} (you)" if who == reader else who
        yield "mine" * (who == reader), _numbers(own), format_html("{} {}", name, _links(jobs))


def _sharers(gpu: GpuView, reader: str) -> tuple[str, str, str]:
    """As in: ann 0.5 #7 #9, bob 0.25 #8, 0.25 free."""
    by_owner: dict[str, list[Holder]] = defaultdict(list)
    for holder in gpu.holders:
        by_owner[holder.owner].append(holder)
    parts = [
        format_html(
            '<span class="{}">{} {} {}</span>',
            *(("mine", f"{who} (you)") if who == reader else ("", who)),
            as_gpus(sum(holder.share for holder in own)),
            _links(holder.job for holder in own),
        )
        for who, own in by_owner.items()
    ]
    for direct in gpu.outside_jobs:
        parts.append(format_html("{} {}", _owner_outside(direct), as_gpus(direct.share)))
    if gpu.unclaimed:
        why = f", stranded: {CAUSES[gpu.stranded.cause].lower()}" if gpu.stranded else ""
        rest = '<span class="muted">{}<span class="cause">{}</span></span>'
        parts.append(format_html(rest, _rest(gpu), why))
    return "shares", _numbers([gpu]), format_html_join(", ", "{}", zip(parts))


def _links(jobs: Iterable[int]) -> str:
    links = ((reverse("job", args=[job]), job) for job in jobs)
    return format_html_join(" ", '<a href="{}">#{}</a>', links)


def _remarks(gpus: Iterable[GpuView], out_because: str) -> Iterable[tuple[str, str, str]]:
    alike: dict[tuple[str, str], list[GpuView]] = defaultdict(list)
    for gpu in (gpu for gpu in gpus if gpu.state != "held"):
        if gpu.stranded and (caveat := CAVEATS.get(gpu.stranded.cause)):
            alike["caveat", f"free, but {caveat}"].append(gpu)
        elif gpu.stranded:
            alike["cause", f"free, stranded: {CAUSES[gpu.stranded.cause].lower()}"].append(gpu)
        elif gpu.state != "free":
            note = Truncator(gpu.note or out_because).chars(NOTE_CHARACTERS)
            alike[f"out {gpu.state}", f"{gpu.state}: {note}" if note else gpu.state].append(gpu)
    return ((kind, _numbers(own), text) for (kind, text), own in alike.items())


def _numbers(gpus: Iterable[GpuView]) -> str:
    """As in 0-3, 6."""
    indices = sorted({gpu.index for gpu in gpus})
    runs = groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return ", ".join(f"{s[0]}\N{EN DASH}{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)
