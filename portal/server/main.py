"""`gpuyard-server`, the installed manage.py."""

import atexit
import gc
import os
import sys

from portal.server import allocator


def main() -> None:
    if sys.argv[1:] in (["--version"], ["version"]):  # Django would print its own
        from gpuyard import version

        sys.stdout.write(f"gpuyard-server {version.installed()}\n")
        return
    # Collecting garbage while Django loads, and again at exit, is a fifth of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    allocator.use_one_heap()
    from django.core.exceptions import ImproperlyConfigured

    from portal.core.safe_output import Commands

    # Not setdefault: the shell may belong to another Django project.
    os.environ["DJANGO_SETTINGS_MODULE"] = "portal.settings"
    try:
        import portal.settings  # noqa: F401  (Django would hide the cause of a bad setting)

        Commands(sys.argv).execute()
    except ImproperlyConfigured as error:
        sys.exit(f"gpuyard-server: {error}")
    except Exception as error:
        from portal.core import outages

        if (cause := outages.cause_of(error)) in (outages.NO_ROOM, outages.NO_ROOM_IN_DATABASE):
            sys.exit(f"gpuyard-server: {cause} Make room, and try again. ({error})")
        raise
