from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST
from rest_framework.serializers import ValidationError

from portal import validation
from portal.control import options
from portal.forecast import estimates
from portal.web.common import SignedIn, admins_only
from scheduler.model import POLICIES


def overview(request: SignedIn) -> HttpResponse:
    context = {"status": options.status(), "policies": POLICIES, "accuracy": estimates.accuracy()}
    return render(request, "scheduler.html", context)


@require_POST
@admins_only
def choose_policy(request: SignedIn) -> HttpResponse:
    try:
        name = options.choose({"policy": request.POST.get("policy", "")})
        messages.success(request, f"The policy is now {name}.")
    except ValidationError as error:
        messages.error(request, " ".join(validation.messages(error.detail)))
    return redirect("scheduler")
