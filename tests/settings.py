"""The product's settings, pointed at throw-away storage. `tests.services` sets the two URLs."""

import atexit
import os
import shutil
import tempfile

from tests.support.paths import FIRST_REDIS_DATABASE

for name in [name for name in os.environ if name.startswith("GPUYARD_")]:
    del os.environ[name]
os.environ["GPUYARD_DATA_DIR"] = tempfile.mkdtemp(prefix="gpuyard-test-")
os.environ["DATABASE_URL"] = os.getenv("TEST_DATABASE_URL", "")
os.environ["REDIS_URL"] = os.getenv("TEST_REDIS_URL", "")
if os.environ["REDIS_URL"]:
    os.environ["REDIS_URL"] = f"{os.environ['REDIS_URL'].rpartition('/')[0]}/{FIRST_REDIS_DATABASE}"
atexit.register(shutil.rmtree, os.environ["GPUYARD_DATA_DIR"], ignore_errors=True)

from portal.settings import *  # noqa: E402, F403
from portal.settings import DATA_DIR, DATABASES  # noqa: E402

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
if not os.environ["DATABASE_URL"]:
    DATABASES["default"]["TEST"] = {"NAME": DATA_DIR / "test.sqlite3"}  # threads need a file
WHITENOISE_AUTOREFRESH = True  # or each of the test's clients would first list all static files
