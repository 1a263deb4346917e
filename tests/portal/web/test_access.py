"""Every route, as owner, teammate, outsider, admin and anonymous."""

import copy
import gzip
from collections import defaultdict
from datetime import timedelta

import pytest
from django.db import transaction
from django.urls import URLResolver, get_resolver, resolve, reverse
from django.utils import timezone
from rest_framework.test import APIClient

from portal.backends.slurm.models import Bridge
from portal.jobs import services as jobs
from portal.jobs import snapshots
from portal.jobs.logs import outputs_of
from portal.jobs.sbatch.models import SlurmName
from portal.jobs.secrets import services as secrets
from portal.monitoring.health.models import Idling
from portal.notifications.services import announce_events
from portal.people import members, tokens
from portal.scheduling.bookings.models import Booking
from portal.scheduling.whatif import changes
from tests.agents.protocol.test_archives import archive
from tests.portal.plans import test_plans_access
from tests.support.lab import body

SECRET = "s3cr3t"
MEMBERS = {"owner", "teammate", "outsider", "admin"}
EVERYONE = {*MEMBERS, "anonymous"}
INSIDE = CANCELLERS = {"owner", "admin"}
OWNER, ADMIN, NOBODY = {"owner"}, {"admin"}, set()
LEADS = {"teammate", "admin"}

PAGES = (
    "",
    "fragmentation/",
    "queue/",
    "scheduler/",
    "jobs/",
    "jobs/mine/",
    "jobs/new/",
    "jobs/{job}/",
    "nodes/",
)
PAGES += ("nodes/n1/", "people/", "account/", "account/password/", "charts/cluster/")
PAGES += ("charts/nodes/n1/", "charts/jobs/{job}/", "{plotly}")
READS = ("jobs/", "jobs/{job}/", "nodes/", "nodes/n1/", "teams/", "teams/vision/", "users/")
READS += ("users/owner/", "tokens/", "me/", "cluster/", "usage.csv", "schema/", "docs/")
READS += ("jobs/{job}/why/", "scheduler/")
PAGES += ("jobs/templates/", "notifications/", "notifications/settings/", "scheduler/slurm-names/")
PAGES += ("account/defaults/",)
READS += ("me/defaults/",)
READS += ("templates/", "notifications/", "me/notifications/", "webhooks/", "snapshots/")
READS += (
    "slurm-names/",
    "slurm-names/{name}/",
)
ADMIN_PAGES = (
    "add-node/",
    "people/add-team/",
    "people/add-user/",
    "people/teams/vision/",
    "people/users/owner/",
)
PAGES += ("interactive/", "banners/", "calendar/", "usage/")
READS += ("accounting/", "accounting.csv", "me/quotas/", "options/", "jobs/{job}/efficiency/")
READS += ("reservations/", "reservations/{reservation}/")
ADMIN_READS = ("attention/", "options/", "what-if/", "what-if/{replay}/")
ADMIN_READS += ("what-if/teams/vision/", "what-if/users/owner/")
ADMIN_READS += ("api/v1/attention/", "api/v1/what-if/", "api/v1/what-if/{replay}/")
WINDOW = {
    "reason": "x",
    "starts_at": "2020-01-01T00:00",
    "ends_at": str(timezone.now() + timedelta(1)),
}
ROUTES = [
    ("POST", "account/defaults/", {"setup": "true"}, MEMBERS),
    ("PATCH", "api/v1/me/defaults/", {"setup": "true"}, MEMBERS),
    *(("GET", page, None, MEMBERS) for page in PAGES),
    *(("GET", f"api/v1/{path}", None, MEMBERS) for path in READS),
    *(("GET", page, None, ADMIN) for page in ADMIN_PAGES),
    *(
        ("POST", page, {"name": "x", "weight": 1, "guaranteed_gpus": 0, "username": "x"}, ADMIN)
        for page in ADMIN_PAGES
    ),
    *(("GET", path, None, ADMIN) for path in ADMIN_READS),
    ("POST", "api/v1/slurm/scontrol/", {"words": ["show", "job"]}, MEMBERS),
    *(
        ("POST", f"{way}{path}", data, allowed)
        for way in ("", "api/v1/")
        for path, data, allowed in (
            ("nodes/n1/drain/", {"reason": "x"}, ADMIN),
            ("nodes/n1/resume/", {}, ADMIN),
            ("nodes/n1/clear-fault/", {}, ADMIN),
            ("nodes/n1/gpus/{gpu}/resume/", {}, ADMIN),
            ("nodes/n1/gpus/{gpu}/allow/", {}, ADMIN),
            ("jobs/{idle}/extend/", {}, CANCELLERS),
            ("jobs/{idle}/time-limit/", {"time_limit_s": 600}, CANCELLERS),
            ("jobs/{idle}/reclaim/", {}, ADMIN),
            ("what-if/", {"policy": "fifo"}, ADMIN),
            ("scheduler/pause/", {"reason": "x"}, ADMIN),
            ("scheduler/resume/", {}, ADMIN),
            ("scheduler/release/", {}, ADMIN),
            ("jobs/{job}/release/", {}, CANCELLERS),
            ("jobs/{job}/hold/", {}, CANCELLERS),
        )
    ),
    ("POST", "api/v1/nodes/n1/gpus/{gpu}/drain/", {"reason": "x"}, ADMIN),
    ("POST", "what-if/{replay}/act/", {"apply": ""}, ADMIN),
    ("POST", "api/v1/what-if/{replay}/cancel/", {}, ADMIN),
    ("PATCH", "api/v1/options/", {"time_zone": "UTC"}, ADMIN),
    ("POST", "calendar/", WINDOW, ADMIN),
    ("POST", "calendar/{reservation}/remove/", {}, ADMIN),
    ("POST", "api/v1/reservations/", {"team": None, **WINDOW}, ADMIN),
    ("DELETE", "api/v1/reservations/{reservation}/", None, ADMIN),
    ("GET", "jobs/{idle}/open/", None, OWNER),
    ("GET", "healthz", None, EVERYONE),
    ("GET", "sign-in/", None, EVERYONE),
    ("GET", "sign-in/forgot/", None, EVERYONE),
    ("GET", "welcome/MQ/bad/", None, EVERYONE),
    ("GET", "jobs/{job}/copy/", None, INSIDE),
    ("GET", "api/v1/jobs/{job}/speed/", None, INSIDE),
    ("GET", "api/v1/jobs/{job}/metrics/", None, INSIDE),
    ("GET", "api/v1/jobs/{sweep}/results/", None, INSIDE),
    ("GET", "jobs/{job}/curves/", None, INSIDE),
    ("POST", "jobs/new/", {"command": "true"}, MEMBERS),
    ("POST", "jobs/new/preview/", {"gpus": "1"}, MEMBERS),
    ("POST", "scheduler/policy/", {"policy": "fifo"}, ADMIN),
    ("PATCH", "api/v1/scheduler/", {"policy": "fifo"}, ADMIN),
    ("POST", "jobs/{job}/cancel/", {}, CANCELLERS),
    ("GET", "jobs/{job}/edit/", None, OWNER),
    ("POST", "jobs/{job}/edit/", {"command": "other"}, OWNER),
    ("POST", "jobs/{job}/edit/preview/", {"command": "other"}, OWNER),
    ("POST", "jobs/{job}/sooner/", {}, OWNER),
    ("PATCH", "api/v1/jobs/{job}/", {"command": "other"}, OWNER),
    ("PATCH", "api/v1/jobs/{job}/", {"held": True}, CANCELLERS),
    ("POST", "jobs/selected/", {"do": "cancel", "all": "on"}, MEMBERS),
    *(
        ("POST", f"api/v1/jobs/{action}/", data, allowed)
        for action in ("cancel", "hold", "release", "retry")
        for data, allowed in (({"all": True}, MEMBERS), ({"owner": "owner"}, CANCELLERS))
    ),
    ("POST", "jobs/{job}/again/", {}, OWNER),
    ("POST", "jobs/{job}/share/", {"share": "yes"}, OWNER),
    ("POST", "nodes/n1/options/", {"rack": "r", "sharing": "team"}, ADMIN),
    ("POST", "nodes/n1/retire/", {}, ADMIN),
    ("POST", "nodes/n1/gpus/{gpu}/clear-fault/", {}, ADMIN),
    ("POST", "people/users/owner/cancel-leftovers/", {}, ADMIN),
    ("POST", "people/users/owner/invite/", {}, ADMIN),
    ("POST", "account/", {"name": "t", "scopes": ["read"]}, MEMBERS),
    ("GET", "audit/", None, ADMIN),
    ("GET", "api/v1/audit/", None, ADMIN),
    ("GET", "metrics", None, MEMBERS),
    ("GET", "people/import/", None, ADMIN),
    ("POST", "api/v1/users/owner/invite/", {}, ADMIN),
    ("GET", "people/teams/vision/members/", None, LEADS),
    ("POST", "people/teams/vision/members/", {"username": "outsider"}, LEADS),
    ("POST", "people/teams/vision/members/owner/", {"remove": ""}, LEADS),
    ("POST", "people/teams/vision/members/owner/", {"lead": ""}, ADMIN),
    ("POST", "people/teams/vision/members/teammate/", {"remove": ""}, ADMIN),
    ("POST", "people/teams/vision/members/teammate/", {}, ADMIN),
    ("POST", "people/teams/speech/members/", {"username": "teammate"}, ADMIN),
    ("PUT", "api/v1/teams/vision/members/outsider/", {}, LEADS),
    ("PUT", "api/v1/teams/vision/members/outsider/", {"is_lead": True}, ADMIN),
    ("DELETE", "api/v1/teams/vision/members/owner/", None, LEADS),
    ("DELETE", "api/v1/teams/vision/members/teammate/", None, ADMIN),
    ("DELETE", "api/v1/teams/speech/members/outsider/", None, ADMIN),
    ("POST", "account/tokens/{token}/revoke/", {}, OWNER),
    ("GET", "api/v1/jobs/{job}/log/", None, INSIDE),
    ("POST", "api/v1/jobs/", {"command": "true"}, MEMBERS),
    ("POST", "api/v1/jobs/batch/", {"jobs": [{"command": "true"}]}, MEMBERS),
    ("PATCH", "api/v1/jobs/{job}/", {"share_with_team": True}, OWNER),
    ("POST", "api/v1/jobs/{job}/cancel/", {}, CANCELLERS),
    ("POST", "api/v1/jobs/{job}/rerun/", {}, OWNER),
    ("PATCH", "api/v1/nodes/n1/", {"trusted": False}, ADMIN),
    ("POST", "api/v1/nodes/n1/retire/", {}, ADMIN),
    ("POST", "api/v1/nodes/n1/gpus/{gpu}/clear-fault/", {}, ADMIN),
    ("POST", "api/v1/teams/", {"name": "new"}, ADMIN),
    ("PUT", "api/v1/teams/vision/", {"name": "vision", "max_gpus": 9}, ADMIN),
    ("DELETE", "api/v1/teams/speech/", None, ADMIN),
    ("POST", "api/v1/users/", {"username": "new"}, ADMIN),
    ("PATCH", "api/v1/users/owner/", {"is_admin": True}, ADMIN),
    ("POST", "api/v1/tokens/", {"name": "t"}, MEMBERS),
    ("DELETE", "api/v1/tokens/{token}/", None, OWNER),
    ("POST", "api/v1/join-tokens/", {}, ADMIN),
    ("POST", "jobs/{job}/copy/preview/", {"gpus": "1"}, INSIDE),
    ("POST", "jobs/{sweep}/retry-failed/", {}, OWNER),
    ("POST", "api/v1/jobs/{sweep}/retry-failed/", {}, OWNER),
    ("GET", "api/v1/jobs/{job}/outputs/", None, INSIDE),
    ("GET", "api/v1/jobs/{job}/outputs.tar", None, INSIDE),
    ("GET", "api/v1/jobs/{job}/outputs-summary/", None, INSIDE),
    ("GET", "api/v1/agent/outputs/{digest}/", None, NOBODY),
    ("GET", "api/v1/jobs/{job}/outputs/result", None, INSIDE),
    ("GET", "api/v1/snapshots/{snapshot}/", None, OWNER),
    ("GET", "api/v1/users/owner/leftover-jobs/", None, ADMIN),
    ("POST", "api/v1/users/owner/leftover-jobs/cancel/", {}, ADMIN),
    ("GET", "jobs/{job}/save/", None, INSIDE),
    ("GET", "jobs/templates/{template}/", None, OWNER),
    ("GET", "jobs/templates/{template}/edit/", None, OWNER),
    ("POST", "jobs/templates/{template}/delete/", {}, OWNER),
    ("PATCH", "api/v1/templates/{template}/", {"name": "x"}, OWNER),
    ("POST", "api/v1/templates/{template}/submit/", {}, OWNER),
    ("POST", "people/teams/speech/delete/", {}, ADMIN),
    ("GET", "notifications/{notice}/", None, OWNER),
    ("POST", "api/v1/notifications/{notice}/read/", {}, OWNER),
    ("POST", "notifications/read/", {}, MEMBERS),
    ("POST", "api/v1/notifications/read/", {}, MEMBERS),
    ("POST", "notifications/webhooks/{hook}/delete/", {}, OWNER),
    ("GET", "api/v1/webhooks/{hook}/", None, OWNER),
    ("POST", "scheduler/slurm-names/", {"kind": "option", "name": "x"}, ADMIN),
    ("POST", "scheduler/slurm-names/{name}/delete/", {}, ADMIN),
    ("DELETE", "api/v1/slurm-names/{name}/", None, ADMIN),
    ("GET", "api/v1/agent/snapshots/{digest}/", None, NOBODY),
    ("GET", "api/v1/slurm-history/", None, ADMIN),
    ("POST", "what-if/slurm/", {}, ADMIN),
    ("GET", "api/v1/bridges/", None, MEMBERS),
    ("GET", "api/v1/bridges/{bridge}/", None, MEMBERS),
    ("POST", "api/v1/bridges/{bridge}/retire/", {}, ADMIN),
    ("POST", "bridges/{bridge}/retire/", {}, ADMIN),
    ("GET", "account/secrets/", None, MEMBERS),
    ("POST", "account/secrets/", {"name": "A", "secret_value": SECRET, "team": "vision"}, LEADS),
    ("POST", "account/secrets/OWN/delete/", {}, OWNER),
    ("POST", "account/secrets/OURS/delete/", {"team": "vision"}, LEADS),
    ("GET", "api/v1/secrets/", None, MEMBERS),
    ("POST", "api/v1/secrets/", {"name": "A", "value": SECRET}, MEMBERS),
    ("POST", "api/v1/secrets/", {"name": "A", "value": SECRET, "team": "vision"}, LEADS),
    ("DELETE", "api/v1/secrets/OWN/", None, OWNER),
    ("DELETE", "api/v1/secrets/OURS/?team=vision", None, LEADS),
    ("POST", "api/v1/agent/doctor/", {"ports": []}, NOBODY),
    ("PUT", "api/v1/agent/doctor/", {"checks": []}, NOBODY),
    ("GET", "api/v1/nodes/n1/doctor/", None, ADMIN),
    ("POST", "api/v1/nodes/n1/doctor/", {}, ADMIN),
    ("POST", "nodes/n1/doctor/", {}, ADMIN),
    ("GET", "api/v1/nodes/n1/variables/", None, ADMIN),
    ("PATCH", "api/v1/nodes/n1/variables/", {"variables": {"A": "1"}}, ADMIN),
    ("POST", "api/v1/node-sharing/", {"sharing": "never", "all": True}, ADMIN),
    ("GET", "node-sharing/", None, ADMIN),
    ("POST", "node-sharing/", {"sharing": "never"}, ADMIN),
    ("GET", "nodes/n1/variables/", None, ADMIN),
    ("POST", "nodes/n1/variables/", {"variables": "A=1"}, ADMIN),
    ("POST", "api/v1/agent/join/", {"name": "n9"}, NOBODY),
    ("GET", "api/v1/agent/package/", None, NOBODY),
    ("POST", "api/v1/agent/leave/", None, NOBODY),
]
TESTED_APART = (
    *("/jobs/1/files/", "/api/v1/jobs/1/files/", "/api/v1/jobs/1/files/a"),  # test_folders
    *("/sign-in/1/bad/", "/sign-out/"),  # test_people
    *("/sign-in/oidc/", "/sign-in/oidc/callback/", "/account/link-ldap/"),  # test_directories
    "/account/confirm-address/bad/",  # test_addresses
    "/api/v1/agent/install.sh",  # test_agent_install
    "/api/v1/imports/",  # test_import
)


@pytest.fixture
def names(lab):
    members.join(lab.teammate.own_teams[0], lab.teammate, is_lead=True)
    agent = lab.agent()
    idle, now = lab.submit(time_limit_s=600), timezone.now()
    agent.start(idle)
    Idling.objects.create(attempt=idle.attempts.get(), idle_gpus=1, held_gpus=1)
    # This one waits for its retry. A later tick could start it, so none follows.
    job = lab.submit(command=f"echo {SECRET}", env={"KEY": SECRET}, workdir=f"/{SECRET}", retries=1)
    outputs_of(agent.key(job)).append(0, gzip.decompress(archive("result").read()), 1 << 20)
    agent.end(
        job, None, "launch_error", detail=f"Cannot use /{SECRET}.", logs=[(0, SECRET.encode())]
    )
    announce_events()
    snapshot = snapshots.store(lab.owner, archive("code"))
    token = tokens.issue(lab.owner, "old")[0]
    secrets.store(lab.owner, {"name": "OWN", "value": SECRET})
    secrets.store(lab.admin, {"name": "OURS", "value": SECRET, "team": "vision"})
    clients = {("anonymous", is_api): APIClient() for is_api in (False, True)}
    for who in MEMBERS:
        user = getattr(lab, who)
        clients |= {(who, False): lab.browser(user), (who, True): lab.api(user)}
    lab.clients = {key: (client, client.cookies) for key, client in clients.items()}
    return {
        "bridge": Bridge.objects.create(name="login").name,
        "idle": idle.pk,
        "replay": changes.start(lab.admin, {"policy": "fifo"}).pk,
        "reservation": Booking.objects.create(starts_at=now, ends_at=now).pk,
        "job": job.pk,
        "notice": lab.owner.notices.create(path="/").pk,
        "gpu": agent.devices[0].uuid,
        "token": token.pk,
        "sweep": jobs.submit(lab.owner, {"command": "true", "grid": {"A": [SECRET]}}).pk,
        "template": lab.owner.templates.create(name="t", spec={"command": SECRET}).pk,
        "hook": lab.owner.webhooks.create(url=f"https://example.org/{SECRET}").pk,
        "name": SlurmName.objects.create(kind="partition", name="gpu").pk,
        "snapshot": snapshot.pk,
        "digest": snapshot.digest,
        "plotly": reverse("plotly")[1:],
    }


def ask(lab, who, method, path, data=None):
    """Each request carries only the cookies of signing in, as if from a new browser."""
    client, cookies = lab.clients[who, path.startswith("api/")]
    client.cookies = copy.deepcopy(cookies)
    return getattr(client, method.lower())(f"/{path}", data, headers={"Accept-Encoding": "gzip"})


def test_a_route_lets_in_exactly_who_it_should(lab, names, subtests):
    for method, path, data, allowed in ROUTES:
        with subtests.test(f"{method} /{path}"):
            assert_who_gets_in(lab, names, method, path, data, allowed)


def assert_who_gets_in(lab, names, method, path, data, allowed):
    for who in sorted(EVERYONE):
        with transaction.atomic():
            response = ask(lab, who, method, path.format(**names), data)
            transaction.set_rollback(True)
        turned_away = response.status_code in (401, 403, 404) or response.get(
            "Location", ""
        ).startswith("/sign-in/")
        assert turned_away == (who not in allowed), who
        assert turned_away or response.status_code < 400, who
        if who not in INSIDE:
            assert SECRET.encode() not in (
                body(response) if response.streaming else response.content
            ), who


def test_the_table_above_has_every_route():
    def views(patterns):
        for pattern in patterns:
            if getattr(pattern, "namespace", None) == "admin":  # test_django_admin walks them all
                continue
            yield from (
                views(pattern.url_patterns)
                if isinstance(pattern, URLResolver)
                else [pattern.callback]
            )

    fill = defaultdict(lambda: 1, plotly=reverse("plotly")[1:])
    listed = [*(path for _, path, _, _ in ROUTES), *TESTED_APART, *test_plans_access.PATHS]
    paths = [f"/{path.format_map(fill).removeprefix('/').partition('?')[0]}" for path in listed]
    assert set(views(get_resolver().url_patterns)) == {resolve(path).func for path in paths}


@pytest.mark.parametrize(
    "path", ["jobs/{job}/", "jobs/{job}/copy/", "api/v1/jobs/{job}/", "api/v1/jobs/{job}/log/"]
)
def test_sharing_opens_a_job_to_its_team_and_no_further(lab, names, path):
    def sees(who):
        response = ask(lab, who, "GET", path.format(**names))
        return SECRET.encode() in (body(response) if response.streaming else response.content)

    assert {who for who in EVERYONE if sees(who)} == INSIDE
    lab.api().patch(f"/api/v1/jobs/{names['job']}/", {"share_with_team": True})
    assert {who for who in EVERYONE if sees(who)} == {*INSIDE, "teammate"}
    assert ask(lab, "teammate", "POST", f"api/v1/jobs/{names['job']}/cancel/").status_code == 403


def test_every_member_sees_who_holds_which_gpu(lab):
    lab.agent()
    job = lab.submit(name="<b>train</b>")
    assert lab.api(lab.outsider).get("/api/v1/nodes/").json()["results"][0]["gpus"][0]["jobs"] == [
        job.pk
    ]
    assert "&lt;b&gt;train&lt;/b&gt;, owner in vision" in lab.browser(lab.outsider).get("/").text


def test_a_cookie_alone_cannot_write(lab):
    lab.agent()
    job = jobs.submit(lab.owner, {"command": "true"})
    forged = APIClient(enforce_csrf_checks=True)
    forged.force_login(lab.owner)
    assert {
        forged.post(f"{start}/jobs/{job.pk}/cancel/").status_code for start in ("", "/api/v1")
    } == {403}
