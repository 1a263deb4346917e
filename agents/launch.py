"""Start a worker's command: confined, as its owner, with a clean environment."""

import os
import pwd
import signal
from pathlib import Path
from typing import NoReturn

from agents.cgroups import Cgroup
from agents.journal import Order


class LaunchError(Exception):
    pass


def launch(order: Order, cgroup: Cgroup) -> tuple[int, int]:
    """The command's process id, and a pipe that carries its output."""
    output, output_writer = os.pipe()
    errors, errors_writer = os.pipe()  # closed by a successful exec
    pid = os.fork()
    if pid == 0:
        try:
            _become_job(order, cgroup, output_writer)
        except Exception as error:
            os.write(errors_writer, str(error).encode(errors="replace")[:1900] or b"unknown error")
        finally:
            os._exit(127)
    os.close(output_writer)
    os.close(errors_writer)
    with open(errors, "rb") as pipe:
        message = pipe.read()
    if message:
        os.waitpid(pid, 0)
        raise LaunchError(message.decode(errors="replace"))
    return pid, output


def _become_job(order: Order, cgroup: Cgroup, output: int) -> NoReturn:
    cgroup.join()
    os.setsid()
    account = _switch_account(order.account)
    # From here on, every file is opened with the owner's rights and no more.
    os.umask(0o022)
    workdir = _enter(order.workdir, account.pw_dir)
    Path(order.scratch).mkdir(mode=0o700)
    argv = _argv(order)
    env = {
        "HOME": account.pw_dir,
        "USER": account.pw_name,
        "LOGNAME": account.pw_name,
        "SHELL": account.pw_shell or "/bin/bash",
        "PWD": str(workdir),
        **order.env,
    }
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)  # an ignored signal would stay so across exec
    try:
        os.execve(argv[0], argv, env)
    except OSError as error:
        raise LaunchError(f"Cannot run {argv[0]}: {error.strerror}.") from None


def _switch_account(name: str) -> pwd.struct_passwd:
    if not name:
        return own_account()
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        raise LaunchError(f"The Unix account {name} does not exist on this node.") from None
    if account.pw_uid == 0:
        raise LaunchError(f"The Unix account {name} is root, and jobs never run as root.")
    os.initgroups(name, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
    return account


def own_account() -> pwd.struct_passwd:
    uid = os.geteuid()
    try:
        return pwd.getpwuid(uid)
    except KeyError:  # a container's arbitrary uid
        return pwd.struct_passwd((str(uid), "", uid, os.getegid(), "", os.getenv("HOME", "/"), ""))


def _enter(workdir: str, home: str) -> Path:
    folder = Path(home, workdir.removeprefix("~/") if workdir != "~" else "")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
    except OSError as error:
        raise LaunchError(f"Cannot use the working folder {folder}: {error.strerror}.") from None
    return folder


def _argv(order: Order) -> list[str]:
    bash = "/bin/bash" if Path("/bin/bash").exists() else "/usr/bin/bash"
    if not order.script:
        return [bash, "-c", "--", order.command]
    script = Path(order.scratch, "script")
    script.write_bytes(order.script.encode())
    script.chmod(0o700)
    # We read the #! line ourselves, since the scratch folder may be mounted noexec.
    first_line = order.script.partition("\n")[0]
    interpreter = first_line[2:].strip().split(maxsplit=1) if first_line.startswith("#!") else []
    return [*(interpreter or [bash]), str(script), *order.args]
