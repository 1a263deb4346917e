from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from portal.control import options
from portal.forecast import estimates
from portal.web.common import SignedIn, admins_only, errors_as_messages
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
