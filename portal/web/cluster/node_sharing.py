"""The page on which admins choose, for many nodes at once, whose jobs may share a GPU."""

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from agents.protocol.slurm_syntax import hostlist, hostranges
from portal.cluster import queries, sharing
from portal.cluster.models import Node, Sharing
from portal.web.common import SignedIn, admins_only, errors_into, posted
from portal.web.jobs.text_fields import Parsed
from scheduler import wording

MEANINGS = {
    Sharing.NEVER: "Only jobs that ask for whole GPUs run there.",
    Sharing.TEAM: "A GPU is shared by one team's jobs at a time. New nodes begin so.",
    Sharing.ANYONE: "Any jobs may meet on a GPU, which packs best.",
}


def _racks() -> list[tuple[str, str]]:
    racks = sorted({node.rack for node in queries.current_nodes()} - {""})
    return [("", "any"), *((rack, rack) for rack in racks)]


class SharingForm(forms.Form):
    nodes = Parsed(hostlist.expand, "all", help_text="Such as a100-[1-2].")
    rack = forms.ChoiceField(label="In rack", required=False, choices=_racks)
    gpu_type = forms.ChoiceField(
        label="With GPUs of type",
        required=False,
        choices=lambda: [("", "any"), *((name, name) for name in queries.gpu_types())],
    )
    sharing = forms.ChoiceField(
        label="Their GPUs may be shared", choices=Sharing.choices, widget=forms.RadioSelect
    )

    def request(self) -> dict[str, object]:
        typed = self.cleaned_data
        is_narrowed = typed["nodes"] or typed["rack"] or typed["gpu_type"]
        return typed | {"nodes": typed["nodes"] or [], "all": not is_narrowed}


@admins_only
def page(request: SignedIn) -> HttpResponse:
    form = SharingForm(posted(request), label_suffix="")
    if form.is_valid():
        with errors_into(form):
            done = sharing.choose(form.request())
            nodes = wording.count(len(done.nodes), "node")
            messages.success(request, f"Changed {len(done.changed):,} of {nodes}.")
            return redirect("node-sharing")
    nodes_now = queries.current_nodes()
    context = {
        "form": form,
        "not_isolated": sharing.NOT_ISOLATED,
        "choices": [(c.label, text, _names(nodes_now, c)) for c, text in MEANINGS.items()],
        "schedulers": sorted({node.scheduler_name for node in nodes_now if node.pool}),
    }
    return render(request, "nodes/sharing.html", context, status=400 if form.errors else 200)


def _names(nodes: list[Node], choice: Sharing) -> str:
    names = (node.name for node in nodes if node.shown_sharing == choice and node.cards)
    return hostranges.compress(sorted(names, key=hostranges.order))
