import subprocess
import tempfile
from functools import cache
from pathlib import Path

LIBRARIES = {"libnvidia-ml.so.1": "nvml_stub.c", "libcuda.so.1": "cuda_stub.c"}


@cache
def _built(source, flags):
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "stub.so"), Path(__file__).with_name(source)
        subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", library, source], check=True)
        return library.read_bytes()


class StubDriver:
    """Builds nvml_stub.c and cuda_stub.c, and writes what they answer."""

    def __init__(self, folder, *flags):
        self.folder, self.count = folder, 0
        folder.mkdir()
        for library, source in LIBRARIES.items():
            (folder / library).write_bytes(_built(source, flags))
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_STUB": str(folder)}
        self.set(0, count=0)

    def set(self, handle, **values):
        (self.folder / str(handle)).mkdir(exist_ok=True)
        for name, value in values.items():
            path = self.folder / str(handle) / name
            if value is None:
                path.unlink(missing_ok=True)
            else:
                path.with_suffix(".new").write_text(str(value))
                path.with_suffix(".new").replace(path)

    def card(self, uuid, **values):
        self.count += 1
        usual = {"name": "NVIDIA A100-SXM4-80GB", "minor": self.count, "bus": self.count}
        usual |= {
            "total": 80 << 30,
            "used": 1 << 30,
            "utilization": 5,
            "temperature": 40,
            "power_mw": 61500,
        }
        self.set(self.count, uuid=uuid, **usual | values)
        self.set(0, count=self.count)
        return self.count

    def use(self, handle, memory_mib, percent=0, pid="$BASHPID"):
        """Shell after which the card lists that process. -1 is a figure that it does not give."""
        return f"echo {pid} {memory_mib} {percent} >>{self.folder}/{handle}/users"

    def three_unlike_orders(self):
        """By index A, B, C; by PCI address B, C, A; by minor number C, A, B."""
        self.card("GPU-A", bus=0xB0, minor=201, utilization=10, name="Tesla T4")
        self.card("GPU-B", bus=0x10, minor=202, utilization=20)
        self.card("GPU-C", bus=0x50, minor=200, utilization=30)
