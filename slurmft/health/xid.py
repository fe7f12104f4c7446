"""NVIDIA's Xid errors: finding them in the kernel log, and what each one calls for."""

import re
from typing import NamedTuple

from slurmft.config.schema import Hardware
from slurmft.health.findings import Action, Finding

OFF_THE_BUS = 79
RECOVERY_ACTION = 154
_NVLINK5 = range(144, 151)

# Any other Xid is a note. That includes 45, which every killed worker can leave behind.
_DRAIN = {
    46: "the GPU stopped processing",
    48: "double-bit ECC error",
    54: "auxiliary power is missing",
    62: "a microcontroller halted",
    64: "a memory row could not be remapped",
    74: "NVLink error",
    79: "the GPU fell off the bus",
    95: "uncontained memory error",
    109: "a context switch timed out",
    110: "security fault",
    119: "the GSP firmware timed out",
    120: "GSP firmware error",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "the GPU failed to initialise",
    155: "NVLink error",
    156: "a resource was retired",
    158: "fatal timeout",
}
_RESTART = {
    8: "the GPU stopped processing",
    11: "bad command stream",
    13: "graphics engine exception",
    25: "bad command stream",
    31: "memory page fault",
    32: "bad command stream",
    68: "video decoder exception",
    69: "graphics engine class error",
    94: "contained memory error",
}
_NAMES = {
    **_DRAIN,
    **_RESTART,
    **dict.fromkeys(_NVLINK5, "NVLink error"),
    43: "a program faulted",
    45: "clean-up after a program ended",
    63: "a memory row was remapped",
    92: "many single-bit ECC errors",
    RECOVERY_ACTION: "the driver's recovery action changed",
}
# By nvmlDeviceGpuRecoveryAction_t. The rest ask for a reset or a reboot, which users cannot do.
_RECOVERY: dict[int, Action] = {0: "note", 3: "restart", 5: "restart"}

_ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}"
_RECORD = re.compile(
    rf"NVRM: Xid \((?:PCI:)?(?P<gpu>{_ADDRESS})[^)\n]*\): (?P<code>\d{{1,9}})\b[^\r\n]*"
    # A lost GPU may be logged with no Xid, over up to three lines that name no other GPU.
    rf"|NVRM: (?:The NVIDIA )?GPU (?:at )?(?P<lost>{_ADDRESS})"
    rf"(?s:(?!{_ADDRESS}).){{0,250}}?fallen off the bus"
)


class Xid(NamedTuple):
    code: int
    gpu: str  # as `pci_address` writes it
    message: str


def pci_address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}"


def parse(log: str) -> list[Xid]:
    """Takes whole lines from /dev/kmsg, dmesg or syslog."""
    found = []
    for match in _RECORD.finditer(log):
        parts = (int(part, 16) for part in (match["gpu"] or match["lost"]).split(":"))
        found.append(Xid(int(match["code"] or OFF_THE_BUS), pci_address(*parts), match[0]))
    return found


def judge(xid: Xid, site: Hardware) -> Finding:
    """The summary is the same whether NVML or the kernel log told of it, so it counts once."""
    name = f": {_NAMES[xid.code]}" if xid.code in _NAMES else ""
    return Finding("xid", _action(xid, site), f"Xid {xid.code} on GPU {xid.gpu}{name}", xid.message)


def _action(xid: Xid, site: Hardware) -> Action:
    if xid.code in site.xid_drain:
        return "drain"
    if xid.code in site.xid_restart:
        return "restart"
    if xid.code in site.xid_note:
        return "note"
    if xid.code in _NVLINK5:
        return "drain" if re.search(r"\bFatal\s+XC", xid.message) else "note"
    if xid.code == RECOVERY_ACTION and (asked := re.search(r" to 0x([0-9a-f]+)", xid.message)):
        return _RECOVERY.get(int(asked[1], 16), "drain")
    return "drain" if xid.code in _DRAIN else "restart" if xid.code in _RESTART else "note"
