"""The program that has the driver limit a cgroup's memory on one card: UUID MIB FOLDER.

It exits with 0 only if the driver then gives the same limit back. That needs driver 615 and root.
It is a program of its own, since NVML can hang or crash its caller.
"""

import os
import sys

import pynvml


def limit(uuid: str, size: int, cgroup: bytes) -> bool:
    if not hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"):  # an older nvidia-ml-py
        return False
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    # Up to the soft limit, memory is guaranteed. Beyond the hard one, an allocation fails.
    wanted = pynvml.c_nvmlSetMemoryLimits_v1_t(nameSpace=cgroup, softLimit=size, hardLimit=size)
    pynvml.nvmlDeviceSetMemoryLimits_v1(card, wanted)
    found = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=cgroup)
    pynvml.nvmlDeviceGetMemoryLimits_v1(card, found)
    return bool(found.hardLimit == size)


if __name__ == "__main__":
    try:
        sys.exit(not limit(sys.argv[1], int(sys.argv[2]) << 20, os.fsencode(sys.argv[3])))
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError) as error:
        sys.exit(str(error))
