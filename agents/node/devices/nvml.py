"""Read GPUs through NVML. Each field is read alone, and one that fails is None."""

from __future__ import annotations

import pwd
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pynvml

from agents.protocol.messages import HEARTBEAT_S, Device, GpuProcess, Sample

ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError)
NVSWITCH = "nvswitch"
# A busy card that reaches its power cap or its target temperature is healthy.
_HARDWARE_SLOWDOWN = (
    pynvml.nvmlClocksEventReasonHwSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
)
_RECOVERY_ACTION = 230  # a field that older releases of pynvml have no name for
_RESETS_AND_REBOOTS = (1, 2, 4, 6, 7)  # of nvmlDeviceGpuRecoveryAction_t
_BRANDS = re.compile(r"\b(nvidia|geforce|tesla)\b")
_PACKAGING = re.compile(r"\b(sxm\d*|pcie|nvl|hbm\w*|\d+gb|generation)\b")


@dataclass(frozen=True)
class Card:
    """One physical GPU. In MIG mode its devices are its instances."""

    pci_bus_id: str
    devices: dict[Device, Sample]
    link_ends: frozenset[str]  # the PCI addresses that its NVLinks reach
    instance_ids: dict[str, tuple[int | None, ...]]  # by UUID, as XIDs name the instances


def gpu_type(model: str) -> str:
    """The name that people ask by: "NVIDIA A100-SXM4-80GB" is "a100"."""
    card, _, profile = model.lower().partition(" mig ")
    words = re.findall(r"[a-z0-9]+", _PACKAGING.sub("", _BRANDS.sub("", card)))
    return "-".join([*(words or ["gpu"]), *profile.split()])


def read_card(index: int) -> Card:
    """Raises one of ERRORS if the card is lost."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    pci = _try(pynvml.nvmlDeviceGetPciInfo, handle)
    whole = _device(
        handle,
        index=index,
        pci_bus_id=_bus_id(pci) if pci else "",
        minor=_try(pynvml.nvmlDeviceGetMinorNumber, handle),
        is_exclusive=_try(pynvml.nvmlDeviceGetComputeMode, handle)
        == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )
    of_card = _of_whole_card(handle)
    mig_mode = _try(pynvml.nvmlDeviceGetMigMode, handle)
    if mig_mode and mig_mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        handles = {
            _instance(instance, whole): instance
            for number in range(_try(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
            if (instance := _try(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, number))
        }
        samples = {device: _sample(instance, of_card) for device, instance in handles.items()}
        calls = pynvml.nvmlDeviceGetGpuInstanceId, pynvml.nvmlDeviceGetComputeInstanceId
        ids = {d.uuid: tuple(_try(call, its) for call in calls) for d, its in handles.items()}
        return Card(whole.pci_bus_id, samples, frozenset(), ids)
    return Card(whole.pci_bus_id, {whole: _sample(handle, of_card)}, _link_ends(handle), {})


def _of_whole_card(handle: object) -> Sample:
    """What its MIG instances share."""
    temperature_c = _try(pynvml.nvmlDeviceGetTemperatureV, handle, pynvml.NVML_TEMPERATURE_GPU)
    if temperature_c is None:  # older drivers have only the deprecated call
        temperature_c = _try(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
    reasons = _try(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:
        reasons = _try(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    return Sample(
        temperature_c=temperature_c,
        ecc_errors=_try(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        throttled=None if reasons is None else bool(reasons & _HARDWARE_SLOWDOWN),
        needs_reset=_needs_reset(handle),
    )


def _needs_reset(handle: object) -> bool | None:
    fields = _try(pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
    if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return fields[0].value.uiVal in _RESETS_AND_REBOOTS


def link_groups(cards: Iterable[Card]) -> dict[str, str]:
    """By PCI address, a name shared by the cards that NVLink joins, directly or by a switch."""
    groups: list[set[str]] = []
    for card in cards:
        if card.link_ends:
            group = {card.pci_bus_id, *card.link_ends}
            touching = [other for other in groups if other & group]
            groups = [other for other in groups if not other & group] + [group.union(*touching)]
    return {address: min(group) for group in groups for address in group}


def _try(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except (pynvml.NVMLError_GpuIsLost, pynvml.NVMLError_ResetRequired):
        raise
    except ERRORS:
        return None


def _device(handle: object, **place: Any) -> Device:
    model = _try(pynvml.nvmlDeviceGetName, handle) or "Unknown GPU"
    memory = _try(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Device(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        type=gpu_type(model),
        model=model,
        memory_mib=memory.total >> 20 if memory else None,
        **place,
    )


def _instance(handle: object, card: Device) -> Device:
    device = _device(
        handle,
        index=card.index,
        pci_bus_id=card.pci_bus_id,
        minor=card.minor,
        parent_uuid=card.uuid,
    )
    if " MIG " in device.model:
        return device
    return device.model_copy(update={"type": f"{card.type}-mig", "model": f"{card.model} MIG"})


def _sample(handle: object, of_card: Sample) -> Sample:
    rates = _try(pynvml.nvmlDeviceGetUtilizationRates, handle)
    # The first version of the call counts the driver's reserved memory as used.
    memory = _try(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or _try(
        pynvml.nvmlDeviceGetMemoryInfo, handle
    )
    power_mw = _try(pynvml.nvmlDeviceGetPowerUsage, handle)
    return Sample(
        utilization=rates.gpu if rates else None,
        memory_used_mib=memory.used >> 20 if memory else None,
        temperature_c=of_card.temperature_c,
        ecc_errors=of_card.ecc_errors,
        throttled=of_card.throttled,
        needs_reset=of_card.needs_reset,
        power_w=None if power_mw is None else power_mw / 1000,
        processes=_processes(handle),
    )


def _processes(handle: object) -> tuple[GpuProcess, ...] | None:
    """Those that compute or render. One that does both is in both of NVML's lists."""
    computing = _try(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if computing is None:
        return None
    rendering = _try(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    found = {each.pid: each for each in [*rendering, *computing]}
    loads = _utilizations(handle) if found else {}
    return tuple(
        _process(each, loads.get(pid, 0) if loads else None) for pid, each in found.items()
    )


def _utilizations(handle: object) -> dict[int, float]:
    """Of the processes that have computed since the last round. Empty if the driver names none."""
    since_us = int((time.time() - HEARTBEAT_S) * 1e6)
    loads = defaultdict(list)
    for each in _try(pynvml.nvmlDeviceGetProcessUtilization, handle, since_us) or ():
        if each.pid and each.smUtil <= 100:
            loads[each.pid].append(each.smUtil)
    return {pid: fmean(its) for pid, its in loads.items()}


def _process(found: Any, utilization: float | None) -> GpuProcess:
    folder, account, name = Path("/proc", str(found.pid)), "", ""
    with suppress(OSError, KeyError):
        name = (folder / "comm").read_text(errors="replace").strip()
        account = f"uid {(uid := folder.stat().st_uid)}"  # as a container's user may stay
        account = pwd.getpwuid(uid).pw_name
    used = found.usedGpuMemory
    return GpuProcess(
        pid=found.pid,
        account=account,
        name=name,
        memory_mib=None if used is None or used >> 20 >= 2**31 else used >> 20,
        utilization=utilization,
    )


def _link_ends(handle: object) -> frozenset[str]:
    ends = set()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _try(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _try(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends.add(NVSWITCH)
        elif pci := _try(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends.add(_bus_id(pci))
    return frozenset(ends)


def _bus_id(pci: Any) -> str:
    return f"{pci.domain:08X}:{pci.bus:02X}:{pci.device:02X}.0"
