"""What a submission gets, and may not exceed, when someone works inside the job."""

from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet
from rest_framework.serializers import ValidationError

from portal.cluster.models import ClusterOptions
from portal.jobs import gpu_shares
from portal.jobs.fields import Resources
from portal.jobs.models import PLACED, Job, State
from portal.people.models import User
from scheduler import wording
from scheduler.gpu_shares import WHOLE_GPU

SETUP_VARIABLE = "GPUYARD_TOOL_SETUP"


@dataclass(frozen=True)
class Tool:
    title: str
    line: str  # it serves HTTP on $GPUYARD_WEB_SOCKET
    gpus: int

    @property
    def command(self) -> str:
        return f'eval "${SETUP_VARIABLE}" &&\nexec {self.line}'


# Its own command can listen on a Unix socket, but then fails to work out its address.
_TENSORBOARD = """import sys
from tensorboard import program
class Server(program.WerkzeugServer):
    def print_serving_message(self): pass
    def get_url(self): return "http://localhost:0/"
board = program.TensorBoard(server_class=Server)
board.configure(sys.argv)
sys.exit(board.main())"""
# The socket is closed to other accounts, and the portal lets in only the owner: hence no token.
TOOLS = {
    "jupyterlab": Tool(
        "JupyterLab",
        'jupyter lab --sock="$GPUYARD_WEB_SOCKET" --no-browser --allow-root \\\n'
        "  --IdentityProvider.token= --ServerApp.allow_remote_access=True",
        gpus=1,
    ),
    "tensorboard": Tool(
        "TensorBoard",
        f"python3 -c '{_TENSORBOARD}' \\\n"
        '  --logdir=. --host="unix://$GPUYARD_WEB_SOCKET" --port=0 --load_fast=false',
        gpus=0,
    ),
}


def title_of(web_tool: str) -> str:
    return TOOLS[web_tool].title if web_tool in TOOLS else web_tool


def fill_in(values: dict[str, Any]) -> None:
    """A web tool's job is interactive, and a known tool needs no command."""
    if not (name := values.get("web_tool")):
        return
    values["interactive"] = True
    if values.get("command") or values.get("script"):
        return
    if name not in TOOLS:
        text = f"Choose {' or '.join(TOOLS)}, or give the command that serves {name}."
        raise ValidationError({"web_tool": [text]})
    values["command"] = TOOLS[name].command
    values.setdefault("gpus", TOOLS[name].gpus)
    values.setdefault("name", name)


def live_jobs(user: User) -> QuerySet[Job]:
    live = user.jobs.filter(state__in=(State.QUEUED, *PLACED), cancel_requested_at=None)
    return live.filter(stored_resources__interactive=True)


def check_limits(job: Job, lock: bool = False) -> None:
    """Queued jobs count too. With `lock`, two requests cannot both pass."""
    if not job.resources.interactive:
        return
    if job.is_sweep:
        raise ValidationError({"interactive": ["A sweep cannot be interactive."]})
    if lock:
        User.objects.select_for_update(no_key=True).get(pk=job.owner_id)
    options = ClusterOptions.current()
    rows = live_jobs(job.owner).exclude(pk=job.pk).values_list("pk", "stored_resources")
    others = {pk: gpu_shares.most_held(Resources(**asked)) for pk, asked in rows}
    hint = f" End one of yours first: {', '.join(map(str, sorted(others)))}." if others else ""
    if (most := options.max_interactive_jobs) is not None and len(others) >= most:
        text = f"You may have {wording.count(most, 'interactive job')} at once.{hint}"
        raise ValidationError({"interactive": [text]})
    most, wanted = options.max_interactive_gpus, gpu_shares.most_held(job.resources)
    if most is not None and wanted and wanted + sum(others.values()) > most * WHOLE_GPU:
        text = f"Your interactive jobs may have {wording.count(most, 'GPU')} in all."
        raise ValidationError({"gpus": [text + hint * (wanted <= most * WHOLE_GPU)]})
