"""An empty, migrated database to copy, since migrating takes seconds.

It is named after the migrations, so all of pytest's processes and later runs share it.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache

import psycopg

from tests.support.paths import BIN, ROOT

CACHE = ROOT / ".pytest_cache/databases"


@cache
def sqlite_template():
    """The file."""
    file = CACHE / f"{_name()}.sqlite3"
    with _locked():
        if not file.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                _migrate(folder, "")
                shutil.move(f"{folder}/gpuyard.sqlite3", file)
    return file


@cache
def postgresql_template(server):
    """The name of a database on the server at this URL."""
    with _locked(), psycopg.connect(server, autocommit=True) as connection:
        if not connection.execute("SELECT FROM pg_database WHERE datname = %s", [_name()]).rowcount:
            connection.execute("DROP DATABASE IF EXISTS migrating")
            connection.execute("CREATE DATABASE migrating")
            with tempfile.TemporaryDirectory() as folder:
                _migrate(folder, f"{server.rpartition('/')[0]}/migrating")
            connection.execute(f"ALTER DATABASE migrating RENAME TO {_name()}")
    return _name()


@cache
def _name():
    files = [ROOT / "requirements.lock", *sorted(ROOT.glob("portal/**/migrations/*.py"))]
    files.append(ROOT / "portal/jobs/claim_guard.py")  # a migration installs it
    return "migrated_" + hashlib.sha256(b"".join(f.read_bytes() for f in files)).hexdigest()[:16]


@contextmanager
def _locked():
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _migrate(folder, url):
    env = {k: v for k, v in os.environ.items() if not k.startswith("GPUYARD_")}
    env |= {"GPUYARD_DATA_DIR": folder, "DATABASE_URL": url, "REDIS_URL": ""}
    subprocess.run([BIN / "gpuyard-server", "migrate", "--verbosity=0"], env=env, check=True)
