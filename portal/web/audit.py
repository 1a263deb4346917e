from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import render

from portal.audit.models import Entry
from portal.audit.queries import EntryFilter
from portal.web.common import SignedIn, admins_only


@admins_only
def trail(request: SignedIn) -> HttpResponse:
    wanted = EntryFilter(request.GET, Entry.objects.all())
    found = wanted.qs if wanted.is_valid() else Entry.objects.none()
    context = {
        "page": Paginator(found, 50).get_page(request.GET.get("page")),
        "kinds": Entry.objects.order_by("kind").values_list("kind", flat=True).distinct(),
        "problems": wanted.errors,
    }
    return render(request, "audit/list.html", context, status=400 if wanted.errors else 200)
