"""Every form that changes something, taken from its page and sent as a browser sends it."""

import functools
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from django.apps import apps
from django.core.cache import cache
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, transaction
from django.urls import URLResolver, get_resolver, resolve
from django.utils import timezone

from gpuyard.planner.graphs import builtin
from portal.backends.slurm.models import Bridge
from portal.cluster.models import Gpu, Node
from portal.jobs.models import Hold, Job
from portal.jobs.sbatch.models import SlurmName
from portal.jobs.secrets import services as secrets
from portal.monitoring.health.models import Idling
from portal.notifications import preferences
from portal.people import services as accounts
from portal.people import tokens
from portal.people.models import User
from portal.plans import services as plans
from portal.plans.models import Plan, PlanState
from portal.scheduling import pause
from portal.scheduling.bookings import services as reservations
from portal.scheduling.whatif import changes, runner
from portal.web import django_admin
from portal.web.forms import duplicates
from tests.client.planner.builders import planned
from tests.portal.backends.test_slurm import SACCT
from tests.support.pages import browser_of, form_on, sign_in

PASSWORD = "the admin's password"
SCRIPT = "#!/bin/bash\r\n" + "echo 'a <long> script' \"$HOME\"\r\n" * 2000
SOON, LATER = (f"{timezone.now() + timedelta(days):%Y-%m-%dT%H:%M}" for days in (30, 31))


@dataclass
class Case:
    page: str
    button: str
    typed: dict = field(default_factory=dict)
    first: Callable = lambda: None
    second_button: str = ""  # on the page that the first one leads to


def upload(text):
    return {"file": SimpleUploadedFile("file.txt", text.encode())}


def on_node(**facts):
    return lambda: Node.objects.update(**facts)


def on_gpu(**facts):
    return lambda: Gpu.objects.filter(index=3).update(**facts)


def restored():
    Job.objects.filter(given_name="waits").update(hold=Hold.RESTORED)


def released():
    Job.objects.filter(hold=Hold.HELD).update(hold=Hold.NONE)


def deactivated():
    User.objects.filter(username="owner").update(is_active=False)


ADMIN = "/django-admin"
CASES = [
    Case("/jobs/new/", "Submit", {"command": SCRIPT, "name": "typed"}),
    Case("/jobs/{failed}/copy/", "Submit", {"name": "typed"}),
    Case("/jobs/{failed}/", "Run again"),
    Case("/jobs/{failed}/", "Share"),
    Case("/jobs/{failed}/save/", "Save", {"name": "typed"}),
    Case("/jobs/{sweep}/", "Retry"),
    Case("/jobs/{waits}/", "Release", first=restored),
    Case("/jobs/{own}/edit/", "Save", {"name": "typed"}),
    Case("/jobs/{own}/", "Hold", first=released),
    Case("/jobs/{own}/", "Make this change", first=released),
    Case("/jobs/mine/", "Release", {"all": "on"}, second_button="Release"),
    Case("/jobs/{idle}/", "Cancel job"),
    Case("/jobs/{idle}/", "Let it idle"),
    Case("/jobs/{idle}/", "Add "),
    Case("/attention/", "Reclaim"),
    Case("/attention/", "Release all", first=restored),
    Case("/interactive/", "Start", {"setup": "typed"}),
    Case("/jobs/templates/{template}/", "Submit", {"name": "typed"}),
    Case("/jobs/templates/{template}/edit/", "Save", {"description": "typed"}),
    Case("/jobs/templates/{template}/edit/", "Delete"),
    Case("/plans/", "Plan", {"source": "shape", "shape": "vit-micro", "gpus": "2"}),
    Case("/plans/{plan}/again/", "Plan", {"gpus": "2"}),
    Case("/plans/{plan}/", "Run on", {"steps": "77"}),
    Case("/plans/{plan}/", "Delete"),
    Case("/notifications/", "Mark all"),
    Case("/account/defaults/", "Save", {"setup": "source typed.sh"}),
    Case("/notifications/settings/", "Save", {"by_email": []}),
    Case("/notifications/settings/", "Send a test"),
    Case("/notifications/settings/", "Add a webhook", {"url": "https://example.org/typed"}),
    Case("/notifications/settings/", "Delete"),
    Case("/account/", "Make a token", {"name": "typed"}),
    Case("/account/", "Revoke"),
    Case("/account/secrets/", "Save", {"name": "typed", "secret_value": "typed"}),
    Case("/account/secrets/", "Delete"),
    Case("/scheduler/", "Use this policy", {"policy": "fifo"}),
    Case("/scheduler/", "Pause", {"reason": "typed"}),
    Case("/scheduler/", "Resume", first=lambda: pause.pause({"reason": "x"})),
    Case("/scheduler/slurm-names/", "Save", {"name": "typed"}),
    Case("/scheduler/slurm-names/", "Delete"),
    Case("/add-node/", "Make the join", {"rack": "typed"}),
    Case("/node-sharing/", "Apply", {"sharing": "never"}),
    Case("/nodes/", "Retire"),
    Case("/nodes/n1/", "Save", {"rack": "typed"}),
    Case("/nodes/n1/", "Drain", {"reason": "typed"}),
    Case("/nodes/n1/", "Retire"),
    Case("/nodes/n1/", "Run the doctor"),
    Case("/nodes/n1/variables/", "Save", {"variables": "A=typed"}),
    Case("/nodes/n1/", "Resume", first=on_node(drain_reason="x")),
    Case("/nodes/n1/", "Clear the fault", first=on_node(fault="x")),
    Case("/nodes/n1/", "Resume", first=on_gpu(drain_reason="x")),
    Case("/nodes/n1/", "Return to service", first=on_gpu(fault="x")),
    Case("/attention/", "Allow", first=on_gpu(outsiders=[{"pid": 7, "account": "a", "name": "b"}])),
    Case("/options/", "Save", {"time_zone": "Asia/Tokyo"}),
    Case("/calendar/", "Reserve", {"reason": "typed", "starts_at": SOON, "ends_at": LATER}),
    Case("/calendar/", "Remove"),
    Case("/what-if/", "Replay", {"count": "77", "gpu_type": "typed"}),
    Case("/what-if/", "Import and replay", upload(SACCT)),
    Case("/what-if/{replay}/", "Make this change"),
    Case("/people/teams/vision/", "What if", {"max_gpus": "77"}, second_button="Replay"),
    Case("/people/users/owner/", "What if", {"max_gpus": "77"}, second_button="Replay"),
    Case("/people/add-team/", "Save", {"name": "typed"}),
    Case("/people/teams/vision/", "Save", {"max_gpus": "77"}),
    Case("/people/teams/empty/", "Delete", first=lambda: accounts.team_named("empty")),
    Case("/people/add-user/", "Save", {"username": "typed"}),
    Case("/people/users/owner/", "Save", {"max_gpus": "77"}),
    Case("/people/users/owner/", "Make a password link"),
    Case("/people/users/owner/", "Cancel them", first=deactivated),
    Case("/people/teams/vision/members/", "Add", {"username": "outsider"}),
    Case("/people/teams/vision/members/", "Remove"),
    Case("/people/import/", "Preview", upload("username\nnew\n"), second_button="Import"),
    Case(ADMIN + "/accounts/team/{team}/change/", "Save", {"max_gpus": "77"}),
    Case(ADMIN + "/accounts/user/{user}/change/", "Save", {"max_gpus": "77"}),
    Case(ADMIN + "/inventory/node/{node}/change/", "Save", {"rack": "typed"}),
    Case(ADMIN + "/jobs/job/", "Go", {"action": "cancel", "_selected_action": "{idle}"}),
    Case(ADMIN + "/accounts/token/", "Go", {"action": "revoke", "_selected_action": "{token}"}),
]
READ_ONLY = """
    / /fragmentation/ /queue/ /scheduler/ /jobs/ /jobs/mine/ /jobs/1/ /jobs/1/open/ /jobs/templates/
    /notifications/ /nodes/ /nodes/n/ /charts/cluster/ /charts/nodes/n/ /charts/jobs/1/ /attention/
    /usage/ /what-if/1/ /people/ /audit/ /banners/ /healthz /metrics /sign-in/oidc/callback/
    /account/confirm-address/t/ /jobs/1/files/ /jobs/1/curves/ /notifications/1/
"""
# These keep nothing, as they take a password or no session. test_repeated_forms has them.
SIGNING_IN = """
    /sign-in/ /sign-in/1/t/ /sign-in/oidc/ /sign-in/forgot/ /sign-out/ /welcome/u/t/
    /account/password/ /account/link-ldap/
"""


@pytest.fixture
def names(lab, settings):
    settings.WEBHOOK_HOSTS, settings.ALLOWED_HOSTS = ["example.org"], ["*"]
    settings.TOOLS_URL = "http://tools.example.org"
    admin, agent = lab.admin, lab.agent()
    accounts.set_password(admin, PASSWORD)
    failed, sweep = lab.submit(admin), lab.submit(admin, array={"indices": [0]})
    lab.tick()
    for job in (failed, sweep.tasks.get()):
        agent.start(job)
        lab.wait(10)
        agent.end(job, 1)
    idle = lab.submit(admin, time_limit_s=600)
    agent.start(idle, time_limit_s=600)
    Idling.objects.create(attempt=idle.attempts.get(), idle_gpus=1, held_gpus=1)
    replay = changes.start(admin, {"teams": {"vision": {"max_gpus": 2}}})
    runner.run_next()
    plan = plans.create(admin, {"model": "vit-micro", "gpus": 1})
    result = planned(builtin.graph_of("vit-micro"), "a100:1").to_json()
    Plan.objects.update(state=PlanState.READY, result=result)
    far = timezone.now() + timedelta(60)
    reservations.reserve(
        {"team": None, "reason": "x", "starts_at": far, "ends_at": far + timedelta(1)}
    )
    preferences.send_test(admin)
    admin.webhooks.create(url="https://example.org/old")
    secrets.store(admin, {"name": "OLD", "value": "old"})
    Bridge.objects.create(name="login")
    SlurmName.objects.create(kind="partition", name="gpu")
    return {
        "failed": failed.pk,
        "sweep": sweep.pk,
        "idle": idle.pk,
        "waits": lab.submit(name="waits", begin=LATER).pk,
        "own": lab.submit(admin, gpus=4, held=True).pk,
        "template": admin.templates.create(name="t", spec={"command": "true"}).pk,
        "plan": plan.pk,
        "replay": replay.pk,
        "team": lab.owner.own_teams[0].pk,
        "user": lab.owner.pk,
        "node": agent.node.pk,
        "token": tokens.issue(admin, "old")[0].pk,
    }


@contextmanager
def opened(case, lab, names):
    """The case's form, filled in. What happens to it is undone."""
    cache.clear()
    with transaction.atomic():
        try:
            case.first()
            page = browser_of(lab.admin).get(case.page.format(**names))
            typed = {
                k: v.format(**names) if isinstance(v, str) else v for k, v in case.typed.items()
            }
            form = form_on(page, case.button).fill(**typed)
            yield form_on(form.send(), case.second_button) if case.second_button else form
        finally:
            transaction.set_rollback(True)


def everything():
    """All that is stored, but for what signing in writes."""
    with connection.cursor() as cursor:
        return {query: cursor.execute(query).fetchall() for query in queries_for_everything()}


@functools.cache
def queries_for_everything():
    """Compiled once: that takes far longer than running them."""
    queries = []
    for table in apps.get_models():
        if table._meta.app_label not in ("web", "sessions") and table.__name__ != "ThrottleCount":
            columns = {field.attname for field in table._meta.concrete_fields} - {"last_login"}
            queries.append(str(table.objects.order_by("pk").values(*columns).query))
    return queries


def test_a_form_that_is_sent_twice_acts_once_and_answers_both_times(lab, names, subtests):
    for case in CASES:
        with subtests.test(f"{case.page} {case.button}"), opened(case, lab, names) as form:
            before, first = everything(), form.send(follow=False)
            assert first.status_code in (200, 302)
            done = everything()
            assert done != before
            again = form.send(follow=False)
            assert everything() == done
            assert again.get("Location") == first.get("Location")
            assert again.text.endswith(first.text.partition(duplicates.PLACE_FOR_NOTE)[2])


def test_a_form_from_an_ended_session_does_nothing_and_comes_back(lab, names, subtests):
    for case in CASES:
        with subtests.test(f"{case.page} {case.button}"), opened(case, lab, names) as form:
            before = everything()
            form.browser.session.flush()
            page = sign_in(form.send(), "admin", PASSWORD)
            assert everything() == before
            assert (page.status_code, "unsent" in vars(page.wsgi_request)) == (200, True)
            if "file" in case.typed or case.second_button:
                continue
            back = form_on(page, case.button)
            for name in case.typed.keys() - {"secret_value"}:  # which is never kept
                by_script = page.wsgi_request.unsent["typed"].get(name, [])
                assert by_script == form.fields[name]
                if name not in ("reason", "action", "_selected_action"):  # written by hand
                    assert back.fields.get(name, []) == form.fields[name]


def test_bad_text_in_any_field_gets_an_ordinary_answer(lab, names, subtests):
    for case in (case for case in CASES if "file" not in case.typed):
        with subtests.test(f"{case.page} {case.button}"), opened(case, lab, names) as form:
            fields = {k: v for k, v in form.fields.items() if "token" not in k and "stamp" not in k}
            for bad in ("", "a\0b", "9" * 30, "nan", "0001-01-01T00:00") if fields else ():
                assert form.fill(**dict.fromkeys(fields, bad)).send(follow=False).status_code < 500


def test_the_table_above_has_every_form(lab, names):
    def routes(patterns, above=""):
        for each in patterns:
            if not isinstance(each, URLResolver):
                yield above + str(each.pattern)
            elif each.namespace not in ("admin", "api"):
                yield from routes(each.url_patterns, above + str(each.pattern))

    covered = [resolve(path) for path in (READ_ONLY + SIGNING_IN).split()]
    for case in CASES:
        with opened(case, lab, names) as form:
            covered.append(resolve(urlsplit(form.action).path))
    left = set(routes(get_resolver().url_patterns)) - {match.route for match in covered}
    assert {route for route in left if not route.endswith(("preview/", ".js"))} == set()

    changing = {
        table._meta.label_lower.replace(".", "_") + ("_change" if admin.editable else "_changelist")
        for table, admin in django_admin.site._registry.items()
        if admin.editable or admin.actions
    }
    assert changing <= {match.url_name for match in covered}
