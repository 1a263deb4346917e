"""The options of NVIDIA's Pyxis, such as --container-image, on Apptainer or rootless Podman.

Both run as the job's owner, among the job's own processes, and so within its limits.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from agents.protocol.container_needs import APPTAINER_LIBRARIES, KEEP_APPTAINER_LIBRARIES
from agents.protocol.rootless_podman import RootlessPodman
from agents.protocol.slurm_syntax import srun_options
from agents.protocol.slurm_syntax.flags import FlagError
from agents.protocol.slurm_syntax.srun_options import Options, is_image_file
from agents.slurm_commands.job import PODMAN_USED, Job

_SETUP = "GPUYARD_CONTAINER_SETUP"  # a variable, which keeps the task's own out of `ps`
_INSIDE = ["/bin/sh", "-c", f'eval "${_SETUP}"; unset {_SETUP}; exec "$@"', "sh"]
# As in Pyxis, the image's variables beat the task's. These are the exceptions.
_ALWAYS = re.compile(r"SLURM|SRUN_|GPUYARD_|PMIX?_|PET_|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)$|TERM$")
_NEVER = re.compile(
    r"(PATH|PWD|OLDPWD|SHELL|SHLVL|_|LANG|LANGUAGE|LC_ALL|TMPDIR|BASH_ENV|ENV|LD_PRELOAD)$"
)
_FOR_RUNTIME = re.compile(
    r"(HOME|USER|LOGNAME|LANG|TERM|GPUYARD_WORKER_KEY|(?i:(https?|no)_proxy))$"
    r"|APPTAINER_(CACHEDIR|TMPDIR|DOCKER_USERNAME|DOCKER_PASSWORD)$|REGISTRY_AUTH_FILE$"
)
# A task may get a user namespace of its own, and MPI's quickest ways to share memory cross none.
_ACROSS_NAMESPACES = {
    "UCX_POSIX_USE_PROC_LINK": "n",
    "UCX_TLS": "^cma",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}
# MPI takes tasks with separate IPC namespaces for separate machines. It then uses TCP, over which
# MPICH 4.0 can hang as it ends. Podman would mount the node's /dev/mqueue, which may not exist.
_SHARED_IPC = ("--ipc=host", "--tmpfs=/dev/mqueue")
_RUNTIME_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def main(job: Job, argv: list[str]) -> int:
    """Run a whole script in the container of its #SBATCH lines. With none, clear up."""
    env = dict(os.environ)
    if not argv:
        _Podman(job, {}, env).remove_all()
        return 0
    try:
        argv, env = enter(job, srun_options.inherited(env), argv, env)
        os.execve(argv[0], argv, env)
    except (FlagError, OSError) as error:
        print(f"gpuyard: {error}", file=sys.stderr)
        return 1


def is_wanted(options: Options) -> bool:
    return "container-image" in options or "container-name" in options


def check(job: Job, options: Options) -> None:
    if is_wanted(options):
        _runtime(job, options, os.environ).mounts()
    for name in () if is_wanted(options) else srun_options.names(srun_options.CONTAINER):
        if name in options:
            raise FlagError(f"--{name} goes with --container-image.")


def is_root_inside(job: Job, options: Options) -> bool:
    return is_wanted(options) and _runtime(job, options, {}).is_root


def enter(
    job: Job, options: Options, argv: list[str], env: dict[str, str], sockets: int = 0
) -> tuple[list[str], dict[str, str]]:
    """The command and the variables with which to start it. This fetches the image if need be."""
    if not is_wanted(options):
        return argv, env
    runtime = _runtime(job, options, env)
    return [*runtime.command(sockets), *_INSIDE, *argv], runtime.variables()


def leave(job: Job, options: Options, env: Mapping[str, str]) -> None:
    if is_wanted(options):
        with suppress(FlagError, OSError):
            _runtime(job, options, env).leave()


def _runtime(job: Job, options: Options, env: Mapping[str, str]) -> _Runtime:
    if "apptainer" in job.runtimes:
        return _Apptainer(job, options, env)
    if "podman" in job.runtimes and not is_image_file(options.get("container-image", "")):
        return _Podman(job, options, env)
    if job.podman.get("refusal") and "podman" not in job.runtimes:
        raise FlagError(job.podman["refusal"])
    needed = "Apptainer" if job.runtimes.get("podman") else "Apptainer or Podman"
    raise FlagError(f"This container needs {needed}, which {job.peers[job.rank].name} lacks.")


class _Runtime:
    is_root = False

    def __init__(self, job: Job, options: Options, env: Mapping[str, str], program: str) -> None:
        self.job, self.options, self.env, self.program = job, options, env, program
        self.name = options.get("container-name", "")
        self.gpus = [] if job.simulated else [*filter(None, self._uuids().split(","))]

    def _uuids(self) -> str:
        return self.env.get("GPUYARD_GPU_UUIDS", "")

    def command(self, sockets: int) -> list[str]:
        raise NotImplementedError

    def leave(self) -> None:
        pass

    def variables(self) -> dict[str, str]:
        """Those of the runtime's own program, which carry the task's into the container."""
        raise NotImplementedError

    def own_variables(self) -> dict[str, str]:
        passed = {name: value for name, value in self.env.items() if _FOR_RUNTIME.match(name)}
        path = f"{Path(self.program).parent}:{_RUNTIME_PATH}"
        return {"HOME": self.job.env["HOME"], **passed, "PATH": path}

    def setup(self, env: Mapping[str, str]) -> str:
        """For the container's shell: the task's variables and its working folder."""
        forced, lines = self.options.get("container-env", "").split(","), []
        for name, value in env.items():
            export = f"command export {shlex.quote(f'{name}={value}')}"
            if not (name.isascii() and name.isidentifier()):
                continue
            if name in forced or _ALWAYS.match(name):
                lines.append(export)
            elif not _NEVER.match(name):
                lines.append(f'[ "${{{name}+x}}" ] || {export}')
        if workdir := self.options.get("container-workdir"):
            lines.append(f"cd -- {shlex.quote(workdir)} || exit")
        else:  # the image's own, if it has one
            lines.append(f'[ "$PWD" != / ] || cd -- {shlex.quote(str(Path.cwd()))} 2>/dev/null')
        return "\n".join(lines)

    def image(self) -> str:
        """A file's path, or from USER@REGISTRY#IMAGE:TAG, REGISTRY/IMAGE:TAG."""
        if not (image := self.options.get("container-image", "")):
            raise FlagError(f"There is no container {self.name} yet. Add --container-image.")
        if is_image_file(image):
            return str(Path(image).expanduser().resolve(strict=True))
        parts = re.fullmatch(r"(?:docker://)?(?:(?:[^#/@]*@)?([\w.:-]+)#)?(\w[\w.:/@-]*)", image)
        if not parts:
            raise FlagError(f"--container-image takes [REGISTRY#]IMAGE[:TAG], not {image[:80]!r}.")
        first, slash, _ = parts[2].partition("/")
        names_registry = slash and re.search("[.:]|^localhost$", first)
        return parts[2] if names_registry else f"{parts[1] or 'docker.io'}/{parts[2]}"

    def mounts(self) -> dict[str, str]:
        """Each as SOURCE:TARGET:MODE, by its target: the cluster's usual ones, then the step's."""
        home, scratch = self.job.env["HOME"], str(self.job.scratch)
        usual = [*self.job.mounts, *["~"] * ("container-mount-home" in self.options), scratch]
        found = {}
        for path, _, mode in (entry.partition(":") for entry in usual):
            path = home + path[1:] if path.startswith("~") else path
            is_unwanted = path == home and "no-container-mount-home" in self.options
            if not is_unwanted and os.path.exists(path):  # noqa: PTH110  (it may be closed)
                found[path] = f"{path}:{path}:{mode or 'rw'}"
        for entry in filter(None, self.options.get("container-mounts", "").split(",")):
            source, target, flags = [*entry.split(":", 2), "", ""][:3]
            source = str(Path(source).expanduser().absolute())
            if not (target := target or source).startswith("/"):
                raise FlagError(f"--container-mounts: the target {target!r} must begin with /.")
            found[target] = f"{source}:{target}:{'ro' if 'ro' in flags.split('+') else 'rw'}"
        return found

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One task of a node fetches the image, and the others wait for it."""
        with open(self.job.scratch / "containers.lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def call(self, *argv: str) -> str:
        done = subprocess.run(
            argv,
            env=self.own_variables(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode:
            lines = re.sub(r"\x1b\[[0-9;]*m", "", done.stderr).strip().splitlines()
            said = " ".join(lines[-3:])[-1500:]
            raise FlagError(f"Its container did not start. {said}")
        return done.stdout


class _Apptainer(_Runtime):
    """It unpacks a container that has a name, is written to, or cannot be mounted."""

    def __init__(self, job: Job, options: Options, env: Mapping[str, str]) -> None:
        super().__init__(job, options, env, job.runtimes["apptainer"])
        self.is_root = "container-remap-root" in options
        self._writes = "container-writable" in options or (
            bool(self.name) and "container-readonly" not in options
        )

    def command(self, sockets: int) -> list[str]:
        mounts, scratch = self.mounts(), self.job.scratch
        if "/tmp" not in mounts:  # it gets one of its own, with a place for what is mounted there
            (scratch / "tmp").mkdir(exist_ok=True)
            mounts = {"/tmp": f"{scratch}/tmp:/tmp:rw", **mounts}
        with self.turn():
            name = self.name or f".{self.env.get('SLURM_STEP_ID', 'batch')}"
            root = self._unpacked(name) if self.name or self._writes else self._fetched()
            for target, mount in mounts.items():
                if Path(target).is_relative_to("/tmp"):
                    _make_mount_point(scratch / f".{target}", mount)
                elif self._writes:
                    _make_mount_point(Path(root, f".{target}"), mount)
        return [
            *(self.program, "--silent", "exec", "--cleanenv", "--no-eval", "--pwd=/"),
            "--no-mount=home,cwd,tmp,hostfs",
            *(f"--bind={mount}" for mount in mounts.values()),
            *["--nv"] * bool(self.gpus),
            *["--writable"] * self._writes,
            *["--fakeroot"] * self.is_root,
            root,
        ]

    def variables(self) -> dict[str, str]:
        lines = (
            # Apptainer's own value is not one of the image's, which would beat the task's.
            f'[ "$LD_LIBRARY_PATH" != {APPTAINER_LIBRARIES} ] || unset LD_LIBRARY_PATH',
            self.setup({**_ACROSS_NAMESPACES, **self.env}),
            KEEP_APPTAINER_LIBRARIES,
        )
        return self.own_variables() | {f"APPTAINERENV_{_SETUP}": "\n".join(lines)}

    def _source(self) -> str:
        return image if (image := self.image()).startswith("/") else f"docker://{image}"

    def _fetched(self) -> str:
        source = self._source()
        if not Path(source).is_dir() and not os.access("/dev/fuse", os.R_OK | os.W_OK):
            return self._unpacked(f".{hashlib.sha256(os.fsencode(source)).hexdigest()}")
        if source.startswith("docker://"):
            flags = ("--no-mount=home,cwd", "--pwd=/")
            self.call(self.program, "exec", *flags, source, "/bin/sh", "-c", ":")
        return source

    def _unpacked(self, name: str) -> str:
        root = self.job.scratch / "containers" / name
        if not root.exists():
            root.parent.mkdir(exist_ok=True)
            self.call(self.program, "build", "--sandbox", "--fix-perms", str(root), self._source())
        return str(root)


def _make_mount_point(path: Path, mount: str) -> None:
    with suppress(OSError):  # the runtime then says what is wrong
        is_file = Path(mount.partition(":")[0]).is_file()
        (path.parent if is_file else path).mkdir(parents=True, exist_ok=True)
        if is_file and not os.path.lexists(path):
            path.touch()


class _Podman(_Runtime):
    """Root inside is the job's owner. A container with a name is kept as an image between steps."""

    def __init__(self, job: Job, options: Options, env: Mapping[str, str]) -> None:
        super().__init__(job, options, env, job.runtimes["podman"])
        self.is_root = "no-container-remap-root" not in options
        key = job.env["GPUYARD_WORKER_KEY"]
        self._kept_as = f"localhost/gpuyard-{key}:{self.name}"
        self._container = f"gpuyard-{key}-{env.get('SLURM_STEP_ID')}-{env.get('SLURM_PROCID')}"
        self._podman = RootlessPodman(self.program, str(job.scratch), job.env["HOME"], job.podman)

    def command(self, sockets: int) -> list[str]:
        if self.gpus and self.job.podman["refusal"]:
            raise FlagError(self.job.podman["refusal"])
        (self.job.scratch / PODMAN_USED).touch()
        with self.turn():
            self._podman.set_up()
            image = self._kept_as if self.name and self._has(self._kept_as) else self.image()
            self.call("/bin/sh", "-c", self._podman.fetch(image, is_quiet=True))
        return [
            *self._podman.command("run", "--pid=host", "--uts=host", "--interactive"),
            *_SHARED_IPC,
            *(f"--name={self._container}", f"--env={_SETUP}"),
            *(["--tty", "--detach-keys="] if os.isatty(0) else []),
            "--user=0" if self.is_root else "--userns=keep-id",
            *["--read-only"] * ("container-readonly" in self.options),
            f"--preserve-fds={sockets}",
            *self._podman.run_flags(self.gpus, self.mounts()),
            image,
        ]

    def variables(self) -> dict[str, str]:
        """It has only the task's own GPUs, which count from 0."""
        counted = ",".join(map(str, range(len(self.gpus))))
        env = {**self.env, **({"CUDA_VISIBLE_DEVICES": counted} if self.gpus else {})}
        return self.own_variables() | {_SETUP: self.setup({**_ACROSS_NAMESPACES, **env})}

    def own_variables(self) -> dict[str, str]:
        return super().own_variables() | self._podman.variables()

    def leave(self) -> None:
        if self.name and self.env["SLURM_LOCALID"] == "0":
            with self.turn(), suppress(FlagError):
                forget = f"--change=ENV {_SETUP}=:"
                self._ask("commit", "--quiet", forget, self._container, self._kept_as)
        self._ask("rm", "--force", "--ignore", "--time=0", self._container)

    def remove_all(self) -> None:
        with suppress(FlagError):
            self.call(*self._podman.clear_up())

    def _ask(self, *words: str) -> str:
        return self.call(*self._podman.command(*words))

    def _has(self, image: str) -> bool:
        with suppress(FlagError):
            self._ask("image", "exists", image)
            return True
        return False
