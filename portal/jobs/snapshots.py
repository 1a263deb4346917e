"""Uploaded archives of code, stored by their hash."""

import hashlib
import os
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import IO

from django.conf import settings
from django.db.models import Sum
from django.utils import timezone
from rest_framework.exceptions import Throttled
from rest_framework.serializers import ValidationError

from agents import archives
from portal.accounts.models import User
from portal.jobs.models import Snapshot

FULL_SIZED_A_DAY = 40  # for each user


def path_of(digest: str) -> Path:
    return settings.DATA_DIR / "snapshots" / digest


def store(user: User, body: IO[bytes], commit: str = "", modified: bool = False) -> Snapshot:
    """The same archive is kept once, so a repeat is safe. The body's size is limited on arrival."""
    today = Snapshot.objects.filter(owner=user, uploaded_at__gt=timezone.now() - timedelta(days=1))
    allowed = FULL_SIZED_A_DAY * settings.MAX_SNAPSHOT_BYTES
    if (today.aggregate(size=Sum("size_bytes"))["size"] or 0) > allowed:
        raise Throttled(detail=f"You have uploaded over {allowed >> 20:,} MiB within a day.")
    path_of("").mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path_of(""), prefix="draft-") as draft:
        seen = hashlib.sha256()
        while data := body.read(1 << 20):
            seen.update(data)
            draft.write(data)
        size = draft.tell()
        draft.seek(0)
        try:
            files = archives.check(draft.file)
        except archives.ArchiveError as error:
            raise ValidationError({"snapshot": [str(error)]}) from None
        os.fsync(draft.fileno())
        os.link(draft.name, f"{draft.name}.whole")
        Path(f"{draft.name}.whole").replace(path_of(seen.hexdigest()))
    same = {"owner": user, "digest": seen.hexdigest(), "commit": commit, "modified": modified}
    snapshot = Snapshot.objects.filter(**same).first() or Snapshot(
        size_bytes=size, files=files, **same
    )
    snapshot.uploaded_at = timezone.now()
    snapshot.save()
    return snapshot
