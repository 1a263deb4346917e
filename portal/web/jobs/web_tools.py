"""Starting JupyterLab and the like, and the way into them."""

import re
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.http.request import split_domain_port
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache

from gpuyard import units
from portal.cluster.models import ClusterOptions
from portal.interactive import gateway, origins, tool_sessions
from portal.jobs import access, interactive, services
from portal.jobs.models import Job, State
from portal.people.models import User
from portal.reports import shared_overview
from portal.web.common import SignedIn, errors_into, posted, require
from portal.web.jobs.form import INPUT_FOR_ERRORS, JobForm, filled_fields

SHARED_FIELDS = (
    "setup",
    "workdir",
    "team",
    "gpus",
    "shared_gpu_memory_gib",
    "gpu_types",
    "time_limit",
    "cpus",
    "memory",
    "image",
)


class ToolForm(forms.Form):
    web_tool = forms.CharField()

    def __init__(self, user: User, data: Any) -> None:
        last = user.jobs.filter(stored_resources__web_tool__in=list(interactive.TOOLS)).first()
        spec = last.spec(private=True) if last else {"env": {}}
        initial = {**spec, "setup": spec["env"].get(interactive.SETUP_VARIABLE, spec.get("setup"))}
        initial = {name: initial.get(name) for name in ("setup", "workdir", "team", "image")}
        super().__init__(data, initial=initial, label_suffix="")
        whole = JobForm(user, data, None)
        self.fields |= {name: whole.fields[name] for name in SHARED_FIELDS}
        self.fields["time_limit"].widget.attrs["placeholder"] = "the longest allowed"
        self.fields[
            "setup"
        ].help_text = "A line that puts the tool on the PATH, if the node lacks it."
        self.fields["gpus"].help_text = "Or a share, as 0.25. If empty, 1; for TensorBoard, 0."

    def submission(self) -> dict[str, Any]:
        return filled_fields(self.cleaned_data)


def start(request: SignedIn) -> HttpResponse:
    form = ToolForm(request.user, posted(request))
    problem = "" if origins.for_job(1, request.get_host()) else origins.NOT_SET_UP
    if not problem and form.is_valid():
        with errors_into(form, INPUT_FOR_ERRORS | {"web_tool": ""}):
            job = services.submit(request.user, form.submission())
            return redirect("job-open", job.pk)
    longest_s = ClusterOptions.current().max_interactive_s
    context = {
        "form": form,
        "problem": problem,
        "tools": interactive.TOOLS.items(),
        "mine": interactive.live_jobs(request.user),
        "longest": longest_s and units.format_duration(longest_s),
        "overview": shared_overview.current(),
    }
    return render(request, "tools/start.html", context, status=400 if form.errors else 200)


@never_cache
def enter(request: SignedIn, pk: int) -> HttpResponse:
    """The portal's part in the handshake of `visits`."""
    job = get_object_or_404(Job, pk=pk)
    require(access.owns(request.user, job), access.OWNER_ONLY)
    origin = origins.for_job(job.pk, request.get_host())
    if origin is None or not job.resources.web_tool:
        messages.error(request, "This job has no web tool." if origin else origins.NOT_SET_UP)
        return redirect(job)
    if job.state in (State.QUEUED, State.STARTING):
        return render(request, "tools/waiting.html", {"job": job})
    if job.state != State.RUNNING:
        return redirect(job)
    if not re.fullmatch(r"[0-9a-f]{64}", state := request.GET.get("state", "")):
        via = split_domain_port(request.get_host())[0]
        return redirect(f"{origin}{gateway.START}?{urlencode({'via': via})}")
    ticket = tool_sessions.invite(job, request.session.session_key or "", state)
    query = urlencode({"ticket": ticket, "next": request.GET.get("next", "/")})
    return redirect(f"{origin}{gateway.ENTER}?{query}")
