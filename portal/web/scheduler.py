from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from portal.control import doubts, options, pause
from portal.forecast import estimates
from portal.jobs import access
from portal.jobs.models import Job
from portal.web.common import SignedIn, admins_only, back, errors_as_messages, require
from scheduler import words
from scheduler.model import POLICIES


def overview(request: SignedIn) -> HttpResponse:
    context = {"status": options.status(), "policies": POLICIES, "accuracy": estimates.accuracy()}
    return render(request, "scheduler.html", context)


@require_POST
@admins_only
def choose_policy(request: SignedIn) -> HttpResponse:
    with errors_as_messages(request):
        name = options.choose({"policy": request.POST.get("policy", "")})
        messages.success(request, f"The policy is now {name}.")
    return redirect("scheduler")


@require_POST
@admins_only
def pause_scheduling(request: SignedIn) -> HttpResponse:
    with errors_as_messages(request):
        pause.pause({"reason": request.POST.get("reason", "")})
    return redirect("scheduler")


@require_POST
@admins_only
def resume_scheduling(request: SignedIn) -> HttpResponse:
    pause.resume()
    messages.success(request, "Scheduling has resumed.")
    return back(request, "scheduler")


@require_POST
@admins_only
def release_all(request: SignedIn) -> HttpResponse:
    messages.success(request, f"Released {words.count(doubts.release(), 'job')}.")
    return back(request, "queue")


@require_POST
def release(request: SignedIn, pk: int) -> HttpResponse:
    job = get_object_or_404(Job, pk=pk)
    require(access.may_cancel(request.user, job), access.NOT_YOURS)
    doubts.release(job)
    return redirect(job)
