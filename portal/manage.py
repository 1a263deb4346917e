"""`gpuyard-server`, the installed manage.py."""

import os
import sys

from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line


def main() -> None:
    # Not setdefault: the shell may belong to another Django project.
    os.environ["DJANGO_SETTINGS_MODULE"] = "portal.settings"
    try:
        import portal.settings  # noqa: F401  (Django would hide the cause of a bad setting)

        execute_from_command_line(sys.argv)
    except ImproperlyConfigured as error:
        sys.exit(f"gpuyard-server: {error}")
