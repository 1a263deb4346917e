from copy import copy
from typing import Any, ClassVar
from urllib.parse import urlsplit

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from agents.protocol import version
from portal.cluster import agent_versions, installer, queries, services, sharing
from portal.cluster.models import Gpu, JoinToken, Node, OutsideJob, Sharing
from portal.jobs import external_jobs
from portal.jobs.models import Worker
from portal.monitoring.speeds.queries import server_speeds
from portal.monitoring.telemetry import live
from portal.reports import gpu_views, shared_overview
from portal.web.common import SignedIn, admins_only, back, errors_as_messages, portal_url, posted
from portal.web.forms.concurrent_edits import EditForm, editing, to_edit

PAGE_SIZE = 100
ENFORCEABLE = {
    "gpus": (
        "GPUs",
        "A job cannot open the other cards.",
        "Only CUDA_VISIBLE_DEVICES keeps a job to its own.",
    ),
    "memory": (
        "Memory",
        "A job is killed past its limit.",
        "Counted when placing jobs, but not limited.",
    ),
    "cpus": (
        "CPUs",
        "A job cannot take more than its share.",
        "Counted when placing jobs, but not limited.",
    ),
    "processes": (
        "Processes",
        "Tracked in a cgroup.",
        "Tracked as descendants of the job's supervisor.",
    ),
}
RACK_HINT = "A job on several nodes is kept within one rack if possible."


class InvitationForm(forms.ModelForm[JoinToken]):
    class Meta:
        model = JoinToken
        fields = ("rack", "trusted")
        help_texts: ClassVar = {"rack": RACK_HINT}


class OptionsForm(EditForm, forms.ModelForm[Node]):
    class Meta:
        model = Node
        fields = ("rack", "trusted", "sharing")
        labels: ClassVar = {"sharing": "Its GPUs may be shared"}
        help_texts: ClassVar = {"rack": RACK_HINT, "sharing": sharing.NOT_ISOLATED}

    def __init__(self, data: Any, node: Node) -> None:
        super().__init__(data, instance=copy(node), initial={"sharing": node.shown_sharing.value})
        if node.pool and isinstance(field := self.fields["sharing"], forms.ChoiceField):
            field.choices = [each for each in Sharing.choices if each[0] != Sharing.TEAM]
        if node.local:  # `up --trust-members` decides
            del self.fields["trusted"]


def node_list(request: SignedIn) -> HttpResponse:
    shown = shared_overview.current()
    page = Paginator(shown.nodes, PAGE_SIZE).get_page(request.GET.get("page"))
    context = {"overview": shown, "page": page, "retired": Node.objects.exclude(retired_at=None)}
    behind = [node.name for node in shown.nodes if node.agent_is_behind]
    return render(request, "nodes/list.html", context | _how_to_upgrade(request, behind))


def _how_to_upgrade(request: SignedIn, behind: list[str]) -> dict[str, Any]:
    command = installer.upgrade_command(portal_url(request)) if request.user.is_admin else ""
    return {"behind": behind, "agent_version": version.current(), "upgrade_command": command}


def detail(request: SignedIn, name: str, form: OptionsForm | None = None) -> HttpResponse:
    node = get_object_or_404(queries.with_gpus(), name=name)
    holders, samples = gpu_views.holders_by_gpu([node]), live.latest([node.pk])
    reserved = gpu_views.reserved_gpus()
    related = ["attempt__job", *(f"attempt__{name}" for name in external_jobs.relations())]
    planned = Worker.objects.filter(node=node, released_at=None).select_related(*related)
    workers = [worker for worker in planned if external_jobs.is_placed(worker.attempt)]
    holding: list[Worker | OutsideJob] = [*workers, *node.outside_jobs]
    context = {
        "node": node,
        "gpus": [
            gpu_views.gpu_view(
                node, g, holders.get(g.pk, ()), samples.get(g.uuid), reserved.get(g.uuid, "")
            )
            for g in node.gpus.all()
        ],
        "workers": workers,
        "drained": {gpu.uuid for gpu in node.gpus.all() if gpu.drain_reason},
        "speed": server_speeds().get(node.name),
        "held_cpus": sum(each.cpus for each in holding),
        "held_memory_mib": sum(each.memory_mib for each in holding),
        "enforcement": [
            (label, what in node.enforced, yes if what in node.enforced else no)
            for what, (label, yes, no) in ENFORCEABLE.items()
        ],
        "form": form or OptionsForm(None, node),
        **_how_to_upgrade(request, [node.name] * agent_versions.is_behind(node)),
    }
    return render(request, "nodes/detail.html", context, status=400 if form else 200)


@admins_only
def add(request: SignedIn) -> HttpResponse:
    form = InvitationForm(posted(request))
    context: dict[str, object] = {"form": form}
    if form.is_valid():
        invitation, secret = services.invite(request.user, **form.cleaned_data)
        url = portal_url(request)
        context |= {
            "invitation": invitation,
            "loopback": urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1"),
            "install_command": installer.command(url, secret),
            "join_command": f"gpuyard-agent join {url} {secret}",
        }
    return render(request, "nodes/add.html", context)


@require_POST
@admins_only
@editing
def set_options(request: SignedIn, name: str) -> HttpResponse:
    node = to_edit(request, Node.objects.all(), name=name)
    if not (form := OptionsForm(request.POST, node)).is_valid():
        return detail(request, name, form)
    services.set_options(node, **form.changes)
    messages.success(request, f"Saved {name}.")
    return redirect("node", name)


@require_POST
@admins_only
def retire(request: SignedIn, name: str) -> HttpResponse:
    services.retire(get_object_or_404(Node, name=name))
    return back(request, "node", name)


@require_POST
@admins_only
def clear_fault(request: SignedIn, name: str, uuid: str = "") -> HttpResponse:
    services.clear_fault(_device(name, uuid))
    return back(request, "node", name)


@require_POST
@admins_only
def drain(request: SignedIn, name: str) -> HttpResponse:
    with errors_as_messages(request):
        device = _device(name, request.POST.get("gpu", ""))
        services.drain(device, {"reason": request.POST.get("reason", "")})
    return back(request, "node", name)


@require_POST
@admins_only
def resume(request: SignedIn, name: str, uuid: str = "") -> HttpResponse:
    services.resume(_device(name, uuid))
    return back(request, "node", name)


@require_POST
@admins_only
def allow(request: SignedIn, name: str, uuid: str) -> HttpResponse:
    services.allow_outsiders(_gpu(name, uuid))
    return back(request, "node", name)


def _gpu(name: str, uuid: str) -> Gpu:
    if "\0" in uuid:  # PostgreSQL refuses to look for one
        raise Http404
    return get_object_or_404(Gpu, node__name=name, uuid=uuid)


def _device(name: str, uuid: str) -> Node | Gpu:
    return _gpu(name, uuid) if uuid else get_object_or_404(Node, name=name)
