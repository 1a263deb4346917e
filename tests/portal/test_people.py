from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.test import Client
from rest_framework.test import APIClient

from portal.accounts import tokens
from portal.accounts.models import Team, Token, User
from portal.inventory import services as inventory


def with_token(secret):
    return APIClient(headers={"Authorization": f"Bearer {secret}"})


def command(*words):
    out = StringIO()
    call_command(*words, stdout=out)
    return out.getvalue().splitlines()[-1]


def test_a_token_is_stored_hashed_and_can_be_revoked(lab):
    made = lab.api().post("/api/v1/tokens/", {"name": "laptop"}).json()
    assert made["token"][3:] not in str(list(Token.objects.values()))
    assert with_token(made["token"]).get("/api/v1/me/").json()["username"] == "owner"
    lab.api().delete(f"/api/v1/tokens/{made['id']}/")
    assert with_token(made["token"]).get("/api/v1/me/").status_code == 401


def test_a_deactivated_user_is_locked_out(lab):
    api, browser = lab.api(), lab.browser()
    lab.api(lab.admin).patch("/api/v1/users/owner/", {"is_active": False})
    assert (api.get("/api/v1/me/").status_code, browser.get("/").status_code) == (401, 302)


def test_an_admin_sets_weights_and_caps_on_a_page_or_through_rest(lab):
    page = {"name": "vision", "weight": 2, "guaranteed_gpus": 0, "max_gpus": 1}
    lab.browser(lab.admin).post("/people/teams/vision/", page)
    assert lab.api().get("/api/v1/teams/vision/").json().items() >= page.items()
    lab.agent()
    first, second = lab.submit(), lab.submit()
    assert (first.state, second.reason_code) == ("starting", "team_cap")
    lab.api(lab.admin).patch("/api/v1/teams/vision/", {"max_gpus": None})
    lab.api(lab.admin).patch("/api/v1/users/owner/", {"max_gpus": 0})
    lab.tick(first, second)
    assert (first.state, second.reason_code) == ("starting", "user_cap"), "a lower cap stops no job"


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("teams/vision/", {"weight": 0}),
        ("teams/vision/", {"weight": "nan"}),
        ("teams/vision/", {"max_gpus": -1}),
        ("teams/vision/", {"max_gpus": 1, "guaranteed_gpus": 2}),
        ("teams/vision/", {"cap": 1}),
        ("teams/vision/", {"name": "speech"}),
        ("users/owner/", {"unix_account": "root"}),
        ("users/owner/", {"username": ".."}),
        ("users/admin/", {"is_admin": False}),
    ],
)
def test_a_change_that_makes_no_sense_is_refused(lab, path, change):
    assert lab.api(lab.admin).patch(f"/api/v1/{path}", change).status_code == 400


def test_a_team_with_jobs_on_record_is_kept(lab):
    lab.agent()
    lab.submit()
    assert "set its cap to 0" in lab.api(lab.admin).delete("/api/v1/teams/vision/").text


def test_a_sign_in_link_works_once(lab):
    path, browser = tokens.sign_in_path(lab.admin), Client()
    assert browser.get(path, follow=True).context["user"] == lab.admin
    browser.post("/sign-out/")
    assert not browser.get(path, follow=True).context["user"].is_authenticated


def test_an_invited_user_chooses_a_password_once_and_signs_in(lab):
    link = (
        lab.browser(lab.admin)
        .post("/people/add-user/", {"username": "new", "is_active": "on"})
        .context["link"]
    )
    Client().get(link)  # a chat's preview
    browser, password = Client(), "a long enough phrase"
    browser.post(browser.get(link).url, {"new_password1": password, "new_password2": password})
    assert Client().post("/sign-in/", {"username": "new", "password": password}).url == "/"
    assert "was used" in Client().get(link, follow=True).text
    assert [team.name for team in User.objects.get(username="new").own_teams] == ["default"]


def test_adduser_makes_the_team_and_token_prints_one_that_works(lab):
    command("adduser", "new", "--team", "fresh")
    command("adduser", "new", "--admin")
    me = with_token(command("token", "new")).get("/api/v1/me/").json()
    assert (me["teams"], me["is_admin"]) == (["fresh"], True)
    with pytest.raises(CommandError, match="username"):
        command("adduser", "a b", "--team", "never")
    assert not Team.objects.filter(name="never").exists()


def test_a_join_token_works_once_and_a_name_clash_does_not_spend_it(lab):
    lab.agent("n1")
    node = with_token(
        lab.api(lab.admin).post("/api/v1/join-tokens/", {"rack": "r7"}).json()["token"]
    )
    answers = [node.post("/api/v1/agent/join/", {"name": name}) for name in ("n1", "n2", "n3")]
    assert [answer.status_code for answer in answers] == [400, 201, 401]
    token = answers[1].json()["token"]
    assert inventory.node_for(token).rack == "r7"
    assert with_token(token).get("/api/v1/jobs/").status_code == 401, "a node is no user"


def test_a_join_token_expires(lab):
    node = with_token(inventory.invite(lab.admin)[1])
    lab.wait(25 * 3600, step_s=25 * 3600)
    assert node.post("/api/v1/agent/join/", {"name": "n"}).status_code == 401
