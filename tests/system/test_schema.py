"""Schemathesis over the whole OpenAPI schema: no request gets a 500.

Only `web` runs meanwhile, with no mail server and no host allowed for webhooks. With no worker and
no agent, nothing that is generated is ever run or sent. SCHEMA_EXAMPLES=100 looks harder.
"""

import json
import os
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from tests import services
from tests.support.paths import ROOT
from tests.support.receivers import web_server
from tests.support.site import Site
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.needs("services"), pytest.mark.timeout(1200)]

EXAMPLES = os.getenv("SCHEMA_EXAMPLES")
# The quick run gives each database one caller.
CALLERS = ["admin", "user"] if EXAMPLES else ["admin" if os.getenv("TEST_DATABASE_URL") else "user"]


def fill(site, who):
    """One of each thing, and the path parameters that lead to it."""

    def made(path, as_user=who, **body):
        answer = site.rest("POST", path, as_user, json=body)
        assert answer.is_success, answer.text
        return answer.json()

    client = site.client(who)
    plan = made("plans/", model="vit-micro", gpus=1)["id"]
    (site.folder / "code").mkdir()
    (site.folder / "code/result").write_text("x")
    snapshot = client.snapshot(site.folder / "code")
    job = client.submit("echo said", snapshot=snapshot, outputs=["result"]).wait()
    made("users/", "admin", username="spare")
    made("teams/", "admin", name="spare")
    window = {
        "team": "default",
        "reason": "x",
        "starts_at": str(soon := datetime.now(UTC) + timedelta(30)),
    }
    window |= {"gpus": 1, "ends_at": str(soon + timedelta(1))}
    wait_for(lambda: site.rest("GET", f"plans/{plan}/", who).json()["state"] == "ready", 120)
    return {
        "jobs": {"id": job.id, "path": "result"},
        "nodes": {
            "name": "v100",
            "uuid": site.rest("GET", "nodes/v100/").json()["gpus"][0]["uuid"],
        },
        "plans": {"id": plan},
        "reservations": {"id": made("reservations/", "admin", **window)["id"]},
        "slurm-names": {"id": made("slurm-names/", "admin", kind="option", name="x")["id"]},
        "snapshots": {"key": snapshot},
        "teams": {"name": "spare", "username": "spare"},
        "templates": {"id": made("templates/", name="t", spec={"command": "true"})["id"]},
        "tokens": {"id": made("tokens/", name="spare")["id"]},
        "users": {"username": "spare"},
        "webhooks": {
            "id": made("webhooks/", url=f"http://{site.env['GPUYARD_WEBHOOK_HOSTS']}/")["id"]
        },
        "what-if": {"id": made("what-if/", "admin", policy="fifo")["id"]},
    }


@pytest.mark.parametrize("who", CALLERS)
def test_no_generated_request_gets_a_500(tmp_path, who):
    with Site(tmp_path) as site, ExitStack() as stack:
        site.env["GPUYARD_WEBHOOK_HOSTS"] = stack.enter_context(web_server()).host
        known = fill(site.up(), who)
        site.kill("server")
        site.env |= {
            "GPUYARD_WEBHOOK_HOSTS": "",
            "REDIS_URL": stack.enter_context(services.redis()),
        }
        site.spawn("server", "gpuyard-server", "web", "--port", site.port)
        site.wait_until_ready()
        site.spawn(
            "schemathesis",
            *("schemathesis", "run", f"{site.url}/api/v1/schema/", "--checks=not_a_server_error"),
            *("--header", f"Authorization: Bearer {site.token(who)}", "--max-redirects=0"),
            *("--seed=1", "--generation-database=none", f"--max-examples={EXAMPLES or 3}"),
            *("--suppress-health-check=all", "--warnings=off", "--no-shrink", "--no-color"),
            f"--phases={'coverage,' * bool(EXAMPLES)}fuzzing",
            SCHEMATHESIS_HOOKS=str(ROOT / "tests/support/schema_hooks.py"),
            KNOWN_PARAMETERS=json.dumps(known),
        )
        assert site.processes["schemathesis"].wait() == 0, site.output("schemathesis")
        assert "Traceback" not in site.output("server")
        assert site.rest("GET", "me/", who).json()["username"] == who
