"""Which files in /dev a confined task gets for its GPUs."""

import fnmatch

from bidwire_node.hardware.gpus import device_files
from bidwire_node.hardware.gpus.nvml import Gpu
from bidwire_shared.model.resources import Device

PRESENT = [
    "/dev/nvidia0",
    "/dev/nvidia3",
    "/dev/nvidiactl",
    *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in range(9)),
]


def test_a_mig_instance_gets_its_card_and_only_its_own_capabilities(tmp_path, monkeypatch):
    for folder, minor in {"gi1": 2, "gi1/ci0": 3, "gi2": 4, "gi2/ci0": 5, "gi2/ci1": 6}.items():
        (path := tmp_path / "gpu3/mig" / folder).mkdir(parents=True)
        (path / "access").write_text(f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n")
    monkeypatch.setattr(device_files, "CAPABILITIES", str(tmp_path))
    monkeypatch.setattr(device_files.glob, "glob", lambda pattern: fnmatch.filter(PRESENT, pattern))
    gpu = Gpu("MIG-a", Device("A100 MIG"), 0, "GPU-a", instance=2, minor=3, compute_instance=1)
    capabilities = "/dev/nvidia-caps/nvidia-cap4", "/dev/nvidia-caps/nvidia-cap6"
    assert device_files.device_files([gpu]) == (*capabilities, "/dev/nvidia3", "/dev/nvidiactl")
    assert device_files.device_files([]) == ()
