"""Time `backup` and `restore` on a year's jobs, beside pg_dump and pg_restore."""

import os
import subprocess
import time
from pathlib import Path

import click
import psycopg

from benchmarks.deployment import BIN, deployment
from benchmarks.scale import world
from benchmarks.scale.run import prepare

LOG = b"step 1000, loss 0.123\n" * 100


def measure(what: str, env: dict[str, str], *command: object) -> float:
    began = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert not process.returncode, what
    seconds, cpu_s = time.monotonic() - began, used.ru_utime + used.ru_stime
    click.echo(f"{what}: {seconds:.0f} s, {cpu_s:.0f} s of CPU, {used.ru_maxrss >> 10} MB")
    return seconds


def write_logs(url: str, data: Path) -> None:
    kept = (
        "SELECT key FROM jobs_worker w JOIN jobs_attempt a ON a.id = attempt_id AND NOT is_pruned"
    )
    with psycopg.connect(url) as database:
        for (key,) in database.cursor().stream(kept):
            (folder := data / "logs" / key[:2] / key).mkdir(parents=True)
            (folder / f"{0:020d}").write_bytes(LOG)


@click.command(help=__doc__)
@click.option("--jobs", default=100_000, show_default=True)
def main(jobs: int) -> None:
    with deployment() as site:
        prepare(site, jobs // world.FINISHED_A_NODE)
        url, server = site.env["DATABASE_URL"], BIN / "gpuyard-server"
        write_logs(url, site.folder / "data")
        ours, theirs = site.folder / "backup.tar.gz", site.folder / "dump"
        with psycopg.connect(url, autocommit=True) as database:
            for name in ("ours", "theirs"):
                database.execute(f"CREATE DATABASE {name}")
        host = url.rpartition("/")[0]
        made = measure("backup", site.env, server, "backup", ours)
        dumped = measure("pg_dump", site.env, "pg_dump", "-Fc", "-f", theirs, url)
        env = site.env | {"GPUYARD_DATA_DIR": f"{site.folder}/a", "DATABASE_URL": f"{host}/ours"}
        restored = measure("restore", env, server, "restore", ours)
        loaded = measure("pg_restore", env, "pg_restore", "-d", f"{host}/theirs", theirs)
        env |= {"GPUYARD_DATA_DIR": f"{site.folder}/b", "DATABASE_URL": ""}
        measure("restore into SQLite", env, server, "restore", ours)
        click.echo(
            f"{ours.stat().st_size >> 20} MB. backup / pg_dump is {made / dumped:.1f}, "
            f"and restore / pg_restore is {restored / loaded:.1f}."
        )


if __name__ == "__main__":
    main()
