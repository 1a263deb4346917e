"""`backup` and `restore`, as real processes."""

import gzip
import io
import json
import shutil
import sqlite3
import tarfile
from contextlib import ExitStack, closing

import pytest

from tests import services
from tests.support.site import Site, gate, text
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.needs("services"), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def database():
    with services.postgresql() as url:
        yield url


@pytest.fixture
def another(tmp_path, monkeypatch):
    monkeypatch.delenv("TEST_DATABASE_URL", raising=False)
    monkeypatch.delenv("TEST_REDIS_URL", raising=False)
    with ExitStack() as stack:

        def made(name, **options):
            (tmp_path / name).mkdir()
            return stack.enter_context(Site(tmp_path / name, **options))

        yield made


def refusal(site, *words, **options):
    done = site.run("gpuyard-server", *words, **options)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    return done.stderr


def stop(site):
    for name in {"server", "worker", "beat"} & site.processes.keys():
        site.kill(name)


def tables(backup):
    with tarfile.open(backup) as tar:
        pieces = {m.name: tar.extractfile(m).read() for m in tar if m.name.startswith("database/")}

    def plain(value):
        return json.loads(value) if str(value).startswith(("{", "[")) else value

    return {
        name: sorted(([plain(value) for value in row] for row in json.loads(piece)), key=_first)
        for name, piece in pieces.items()
    }


def _first(row):
    return str(row[0])


def test_after_a_restore_scheduling_is_paused_no_worker_is_killed_and_none_runs_twice(
    another, database
):
    def submit(name, until="go", **fields):
        command = f"echo {name} >> {ledger}; echo one; {gate(site.folder / until)}; echo two"
        return client.submit(command, **fields)

    def attention():
        return {item["kind"] for item in site.rest("GET", "attention/").json()["results"]}

    site = another("site", postgresql=database, is_new=True).production()
    ledger = site.folder / "ledger"
    site.join("n1", "--simulate", "a100:3:80")
    client = site.client()
    lasting, finishing = submit("lasting"), submit("finishing", "soon", gpus=2, retries=3)
    wait_for(lambda: text(lasting) == text(finishing) == "one\n")
    queued = submit("queued", gpus=2)
    backup = site.folder / site.manage("backup")
    assert backup.stat().st_mode & 0o777 == 0o600
    (site.folder / "soon").touch()
    wait_for(lambda: text(queued) == "one\n" and len(list(site.folder.glob("n1/workers/*"))) == 2)
    late = client.submit("true", gpus=0).wait()

    assert "in use" in refusal(site, "restore", backup, "--replace")
    stop(site)
    assert "--replace" in refusal(site, "restore", backup)
    site.manage("restore", backup, "--replace")
    site.production()
    wait_for(lambda: attention() == {"paused", "restored_jobs", "unknown_jobs"})
    new = submit("new")
    assert new.id > late.id
    wait_for(lambda: new.refresh().data["reason"]["code"] == "paused")
    wait_for(lambda: finishing.refresh().data["reason"]["code"] == "restored")

    site.manage("resume")
    wait_for(lambda: new.refresh().data["reason"]["code"] == "out_of_service")
    assert (lasting.refresh().state, len(site.supervisors())) == ("running", 2)
    (site.folder / "go").touch()
    assert [(job.wait().state, text(job)) for job in (lasting, new)] == [
        ("succeeded", "one\ntwo\n")
    ] * 2
    assert sorted(ledger.read_text().split()) == ["finishing", "lasting", "new", "queued"]
    assert queued.refresh().data["reason"]["code"] == "restored"
    site.rest("POST", f"jobs/{queued.id}/release/", "user")
    assert queued.wait().state == "succeeded"


def test_a_site_moves_to_postgresql_and_back_with_all_it_has(another, database):
    first = another("first").up()
    (first.folder / "code").mkdir()
    (first.folder / "code/run.sh").write_text(
        "printf 'a\\0\\377'; echo $WORD > result; [ $KEY = k-1 ]"
    )
    first.client().set_secret("KEY", "k-1")
    fields = {"snapshot": first.client().snapshot(first.folder / "code"), "outputs": ["result"]}
    fields |= {"secrets": ["KEY"], "gpus": 0.25}
    job = first.client().submit("bash run.sh", env={"WORD": '\\N\t"é🙂'}, name="a\\b", **fields)
    before = job.wait().data
    first.rest("PATCH", "teams/default/", "admin", json={"weight": 1 / 3})
    backups = [first.folder / first.manage("backup")]
    stop(first)
    second, third = another("second", postgresql=database, is_new=True), another("third")
    last = job.id
    for number, site in enumerate((second, third), 1):
        with backups[-1].open("rb") as file:
            done = site.run("gpuyard-server", "restore", "-", stdin=file)
        assert (done.returncode, "The key for 1 secret is missing" in done.stdout) == (0, True)
        shutil.copy(first.folder / "data/encryption-key", site.folder / "data")
        backups.append(site.folder / site.manage("backup"))
        site.tokens = first.tokens
        site.manage("resume")
        client = site.up().client()
        assert client.job(job.id).data == before
        assert b"".join(client.job(job.id).logs()) == b"a\0\xff"
        result = site.rest("GET", f"jobs/{job.id}/outputs/result", "user")
        assert result.text == '\\N "é🙂\n'
        again = client.job(job.id).rerun().wait()
        assert (again.id > last + 1_000_000, again.state) == (True, "succeeded")
        last = again.id - 1  # the next site's backup was made before it
        if number == 1:
            elsewhere = {"GPUYARD_DATA_DIR": f"{site.folder}/other"}
            assert "in use" in refusal(site, "restore", backups[0], "--replace", env=elsewhere)
        stop(site)
    cut = second.folder / "cut"
    cut.write_bytes(backups[0].read_bytes()[:-4])
    assert "cut short" in refusal(second, "restore", cut, "--replace")
    assert len(tables(second.folder / second.manage("backup"))["database/jobs_job/0.json"]) == 2
    assert len({(s.folder / "data/secret-key").read_text() for s in (first, second, third)}) == 1
    # A restore itself writes to these.
    changed = ("audit_", "control_", "inventory_node", "auth_permission", "django_content")
    kept = [
        {name: rows for name, rows in tables(backup).items() if not name[9:].startswith(changed)}
        for backup in backups
    ]
    assert kept[0] == kept[1] == kept[2]


def repacked(whole, change):
    result = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(whole)) as old,
        tarfile.open(fileobj=result, mode="w:gz") as new,
    ):
        for member in old:
            member.name, content = change(member.name, old.extractfile(member).read())
            member.size = len(content)
            new.addfile(member, io.BytesIO(content))
    return result.getvalue()


def test_a_bad_backup_is_refused_and_nothing_is_changed(another):
    def replacing(old, new):
        return repacked(whole, lambda name, content: (name, content.replace(old, new)))

    def state():
        with closing(sqlite3.connect(data / "gpuyard.sqlite3")) as database:
            names = {path.name for path in data.iterdir() if not path.name.startswith("gpuyard.")}
            return list(database.iterdump()), names, (data / "secret-key").read_text()

    site = another("site")
    site.manage("adduser", "early")
    whole, data = (site.folder / site.manage("backup", "b")).read_bytes(), site.folder / "data"
    assert "exists" in refusal(site, "backup", "b")
    site.manage("adduser", "late")
    before = state()
    flipped = gzip.compress(gzip.decompress(whole).replace(b"early", b"earlY"))[:-8] + whole[-8:]
    for bad, why in (
        (b"", "another kind of file"),
        (b"SQLite format 3", "another kind of file"),
        (whole[: len(whole) // 2], "cut short"),
        (flipped, "CRC check failed"),
        (replacing(b'"gpuyard_backup":1', b'"gpuyard_backup":2'), "later release"),
        (replacing(b"0001_initial", b"9999_to_come"), "later release"),
        (repacked(whole, lambda n, c: ("logs/../x" if "_user/" in n else n, c)), "does not belong"),
    ):
        (site.folder / "bad").write_bytes(bad)
        said = refusal(site, "restore", "bad", "--replace")
        assert why in said
        assert said.endswith("Nothing was changed.\n")
    assert state() == before

    (data / "gpuyard.sqlite3").write_bytes(b"ruined" * 1000)
    (data / "restoring").touch()
    assert "cut short" in refusal(site, "token", "early")
    assert (
        "number 42,"
        in site.run("gpuyard-server", "restore", "b", "--replace", "--last-job=41").stdout
    )
    assert site.manage("token", "early")
    assert next(data.glob("replaced-*/gpuyard.sqlite3")).read_bytes().startswith(b"ruined")


def test_nothing_that_was_cached_before_a_restore_is_seen_after_it(another):
    def in_cache(code):
        return site.manage("shell", "-c", f"from django.core.cache import cache; print({code})")

    with services.redis() as redis:
        site = another("site", redis=redis)
        site.manage("backup", "b")
        assert in_cache("cache.get_or_set('usage-book', 'old', None)") == "old"
        assert in_cache("cache.get('usage-book')") == "old"
        site.manage("restore", "b", "--replace")
        assert in_cache("cache.get('usage-book')") == "None"
