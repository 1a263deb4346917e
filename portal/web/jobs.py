from typing import Any

from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST
from rest_framework.serializers import ValidationError

from portal import validation
from portal.control import overview
from portal.forecast import advice, estimates
from portal.jobs import access, queries, services, submission
from portal.jobs.models import Job, State
from portal.speeds import summary
from portal.web.common import SignedIn, errors_into, posted, require
from portal.web.job_form import RENAMED, JobForm

PAGE_SIZE = 50


def job_list(request: SignedIn, mine: bool) -> HttpResponse:
    jobs = Job.objects.filter(owner=request.user) if mine else Job.objects.all()
    wanted = request.GET.copy()
    wanted.setlist("state", [state for state in wanted.getlist("state") if state])
    context = {
        "page": _page(request, queries.JobFilter(wanted, jobs).qs),
        "mine": mine,
        "states": State.values,
    }
    return render(request, "jobs/list.html", context)


def queue(request: SignedIn) -> HttpResponse:
    waiting = Job.objects.filter(state=State.QUEUED).order_by("id")
    page = _page(request, waiting.select_related("estimate").prefetch_related("attempts"))
    context = {
        "page": page,
        "rows": [(job, estimates.stored(job)) for job in page],
        "accuracy": estimates.accuracy(),
    }
    return render(request, "jobs/queue.html", context)


def _page(request: SignedIn, jobs: QuerySet[Job]) -> Any:
    jobs = jobs.select_related("owner", "team").defer("stored_payload")
    return Paginator(jobs, PAGE_SIZE).get_page(request.GET.get("page"))


def submit(request: SignedIn, pk: int | None = None) -> HttpResponse:
    """A blank form, or one filled in from an earlier job."""
    like = get_object_or_404(Job, pk=pk) if pk else None
    require(like is None or access.may_look_inside(request.user, like), access.PRIVATE)
    form = JobForm(request.user, posted(request), like)
    if form.is_valid():
        with errors_into(form, RENAMED):
            data, key = form.submission(), form.cleaned_data["key"]
            # A double click is one job; going back, editing and sending again is another.
            return redirect(
                services.submit(request.user, data, key and f"{key}:{services.digest_of(data)}")
            )
    context = {"form": form, "overview": overview.current()}
    return render(request, "jobs/submit.html", context, status=400 if form.errors else 200)


@require_POST
def preview(request: SignedIn) -> HttpResponse:
    """What submitting the form, as it now stands, would lead to."""
    typed = request.POST.copy()
    if not typed.get("command", "").strip():
        typed["command"] = "true"  # resources are often chosen first
    form = JobForm(request.user, typed, None)
    context: dict[str, Any] = {}
    if form.is_valid():
        with errors_into(form, RENAMED):
            checked = submission.check(request.user, form.submission())
            context = {"warnings": checked.warnings, **_advised(advice.for_submission(checked.job))}
    context["refusals"] = [
        *form.non_field_errors(),
        *(f"{field.label}: {error}" for field in form for error in field.errors),
    ]
    return render(request, "jobs/preview.html", context)


def _advised(told: advice.Advice) -> dict[str, Any]:
    return {"advice": told, "accuracy": estimates.accuracy()}


def detail(request: SignedIn, pk: int) -> HttpResponse:
    job = get_object_or_404(queries.with_placements(), pk=pk)
    attempts = list(job.attempts.all())
    workers = [worker for attempt in attempts for worker in attempt.workers.all()]
    shown = next((worker for worker in attempts[-1].workers.all()), None) if attempts else None
    if wanted := request.GET.get("output"):
        shown = next((w for w in workers if wanted == f"{w.attempt.number}.{w.rank}"), None)
        if shown is None:
            raise Http404
    claims = [claim for worker in workers for claim in worker.claims.all()]
    inside = access.may_look_inside(request.user, job)
    speed = summary.of(job) if inside else None
    context = {
        "job": job,
        "attempts": attempts,
        "workers": workers,
        "shown": shown,
        "missing_gpus": [c.gpu for c in claims if c.gpu.missing_since and not c.ended_at],
        "events": job.events.all(),
        "inside": inside,
        "speed": speed if speed and (speed.speeds or speed.done is not None) else None,
        "owns": access.owns(request.user, job),
        "may_cancel": access.may_cancel(request.user, job),
        **(_advised(advice.for_job(job)) if job.state == State.QUEUED else {}),
    }
    return render(request, "jobs/detail.html", context)


@require_POST
def cancel(request: SignedIn, pk: int) -> HttpResponse:
    job = get_object_or_404(Job, pk=pk)
    require(access.may_cancel(request.user, job), access.NOT_YOURS)
    services.cancel(job, by=request.user)
    return redirect(job)


@require_POST
def run_again(request: SignedIn, pk: int) -> HttpResponse:
    job = _own_job(request, pk)
    try:
        # The CSRF field differs each time that the page is drawn, so a double click is one job.
        key = services.digest_of([pk, request.POST.get("csrfmiddlewaretoken")])
        return redirect(services.run_again(job, key))
    except ValidationError as error:
        messages.error(request, " ".join(validation.messages(error.detail)))
        return redirect("job-copy", pk)


@require_POST
def share(request: SignedIn, pk: int) -> HttpResponse:
    job = _own_job(request, pk)
    services.share(job, request.POST.get("share") == "yes")
    return redirect(job)


def _own_job(request: SignedIn, pk: int) -> Job:
    job = get_object_or_404(Job, pk=pk)
    require(access.owns(request.user, job), access.OWNER_ONLY)
    return job
