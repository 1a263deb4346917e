"""What a job takes along from the shell that submits it."""

import os
import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from gpuyard.credentials import may_be_credential

# These choose programs and libraries, so a container must not get them.
_TOOL_PATHS = re.compile(
    r"(PYTHON|LD_LIBRARY_|LD_RUN_|LIBRARY_|C|C_INCLUDE_|CPLUS_INCLUDE_|PKG_CONFIG_|CMAKE_PREFIX_"
    r"|CUDA_|CUDNN_|ROCM_|MAN|CLASS|MODULE|NODE_|JULIA_DEPOT_|JULIA_LOAD_|)PATH|LD_PRELOAD"
    r"|PYTHON(HOME|USERBASE)|VIRTUAL_ENV|UV_PROJECT_ENVIRONMENT|PERL5LIB|R_LIBS(_USER)?|BASH_ENV"
    r"|_?CONDA_(PREFIX(_\d+)?|EXE|PYTHON_EXE|ROOT|ENVS_(PATH|DIRS))|CONDARC|MAMBA_(EXE|ROOT_PREFIX)"
    r"|(CUDA|CUDNN|NCCL|MPI|JAVA|CARGO|RUSTUP|WORKON|MODULES|PIXI_|ROCM)_?HOME|OPAL_PREFIX"
    r"|(CUDA|CUDNN|NCCL|MPI|PYENV|SPACK|MKL|MODULEPATH)_?ROOT|CUDA_TOOLKIT_ROOT_DIR"
    r"|LMOD_(CMD|DIR|PKG|ROOT|RC|PACKAGE_PATH|MODULERCFILE)|MODULES_CMD|_LMFILES_"
)
_TOOL_SETTINGS = re.compile(
    r"CONDA_(DEFAULT_ENV|SHLVL|STACKED_\d+)|_CE_(M|CONDA)|PYENV_VERSION|PYTHONNOUSERSITE|CC|CXX|FC"
    r"|LOADEDMODULES|LMOD_(VERSION|sys|FAMILY_\w+|SYSTEM_(NAME|DEFAULT_MODULES))"
    r"|_ModuleTable(\d+|_Sz)_|__LMOD_REF_COUNT_\w+|__MODULES_(LM|SHARE_)\w+"
    r"|BASH_FUNC_(module|ml|_module_raw)(%%|\(\))"
)
_CACHES = re.compile(
    r"(?!XDG_CONFIG)\w+_(HOME|CACHE|CACHE_?DIR|CACHE_(PATH|ROOT))|TORCH_EXTENSIONS_DIR|WANDB_DIR"
    r"|CONDA_PKGS_DIRS|NLTK_DATA|TFDS_DATA_DIR|PYTHONPYCACHEPREFIX|OLLAMA_MODELS|CCACHE_DIR"
)
_OFFLINE = re.compile(r"(HF_HUB|HF_DATASETS|TRANSFORMERS)_OFFLINE")
_SETS_A_VARIABLE = re.compile(r"\b(?:setenv|pushenv|(?:pre|ap)pend[-_]path|export)\W+(\w+)")
_WORD = re.compile(r"[\w.+,-]{0,24}")

LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
# The portal warns if a job calls one of these, and neither its shell nor a node has it.
COMMANDS = ("conda", "mpirun", "mpiexec", "apptainer", "singularity", "docker", "podman", "enroot")
LOOK_EVERY_S = 5


def selects_tools(name: str) -> bool:
    return bool(_TOOL_PATHS.fullmatch(name) or _TOOL_SETTINGS.fullmatch(name))


def origin(everything: bool = False, snapshot: Path | None = None) -> dict[str, Any]:
    """The field `origin`. It has the variables that select tools and caches, or `everything`."""
    period = time.monotonic() // LOOK_EVERY_S
    env = (
        _sendable(os.environ) if everything else dict(_tools_of(tuple(os.environ.items()), period))
    )
    found = {"host": socket.gethostname(), "only_tools": not everything}
    if os.name != "posix":  # its paths mean nothing on a node
        return found | {"env": {name: env[name] for name in env if not selects_tools(name)}}
    if snapshot:
        found["dir"] = str(snapshot.resolve())
        if folders := [*_installed_from(snapshot.resolve(), env)]:
            env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), *folders]))
    commands = [*_commands_on(os.getenv("PATH"), period)]
    return found | {"env": env, "umask": _umask(), "limits": _limits(), "commands": commands}


# These two would take a third of the time that a script spends on each submission.
@lru_cache(maxsize=1)
def _tools_of(variables: tuple[tuple[str, str], ...], _period: float) -> Mapping[str, str]:
    return tools_and_caches(_sendable(dict(variables)))


@lru_cache(maxsize=1)
def _commands_on(path: str | None, _period: float) -> tuple[str, ...]:
    return tuple(name for name in COMMANDS if shutil.which(name, path=path))


def tools_and_caches(env: Mapping[str, str]) -> dict[str, str]:
    """A variable passes only by a known name, and with a value of the kind that this name has."""
    activated = set(_set_by_activation(env))

    def passes(name: str, value: str) -> bool:
        if name.startswith("SBATCH_") or name == "GPUYARD_JOB_DIR":  # the portal reads these
            return True
        if may_be_credential(name, value) or "://" in value:
            return False
        if name == "BASH_ENV":  # it defines `module`. Any other such file may export credentials
            return value.startswith(env.get("MODULESHOME") or "\0")
        if selects_tools(name) or _OFFLINE.fullmatch(name):
            return True
        is_path = value.startswith(("/", "~"))
        if name in activated:
            return is_path or bool(_WORD.fullmatch(value))
        return is_path and bool(_CACHES.fullmatch(name))

    return {name: value for name, value in env.items() if passes(name, value)}


def secrets() -> list[str]:
    """The names of this job's, if a job is submitting. They are passed on by name alone."""
    return [name for name in os.getenv("GPUYARD_SECRETS", "").split(",") if name in os.environ]


def _sendable(env: Mapping[str, str]) -> dict[str, str]:
    """The token stays here. So do the secrets of a job that submits, and what is not text."""
    kept_here = {"GPUYARD_TOKEN", *secrets()}
    return {
        name: value
        for name, value in env.items()
        if name not in kept_here and not re.search("[\ud800-\udfff]", name + value)
    }


def _set_by_activation(env: Mapping[str, str]) -> Iterator[str]:
    """The names that the loaded modules and conda's packages set, as their own files tell."""
    files = [Path(path) for path in env.get("_LMFILES_", "").split(":") if path]
    if prefix := env.get("CONDA_PREFIX"):
        files += Path(prefix).glob("etc/conda/activate.d/*.sh")
    for text in map(_text_of, files):
        yield from _SETS_A_VARIABLE.findall(text)


def _installed_from(folder: Path, env: Mapping[str, str]) -> Iterator[str]:
    """Where `pip install -e` points into this folder. The job is to import the snapshot's copy."""
    prefix = env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")
    inside = re.escape(str(folder)) + r"(?:/[^'\n]*)?"
    for packages in Path(prefix).glob("lib/python*/site-packages") if prefix else ():
        for file in packages.glob("*.pth"):
            yield from re.findall(f"^{inside}$", _text_of(file), re.MULTILINE)
        for file in packages.glob("__editable__*finder.py"):  # it names each package's own folder
            mapping = "".join(re.findall("^MAPPING.*", _text_of(file), re.MULTILINE))
            yield from {str(Path(path).parent) for path in re.findall(f"'({inside})'", mapping)}


def _text_of(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""


def _umask() -> int:
    """Setting it to read it would race with other threads, so that is the last resort."""
    if found := re.search(r"^Umask:\s*(\d+)", _text_of(Path("/proc/self/status")), re.MULTILINE):
        return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def _limits() -> dict[str, int]:
    if sys.platform != "linux":
        return {}
    import resource

    return {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] for name in LIMITS}
