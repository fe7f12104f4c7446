"""Which of a host's addresses the run uses."""

import fcntl
import socket
import struct
from contextlib import suppress

from slurmft.errors import InputError

_SIOCGIFADDR = 0x8915


def own_ip(interface: str, other_host: str) -> str:
    """That of `interface` or, with none, this host's on the way to `other_host`."""
    if interface:
        addresses = _addresses()
        if interface not in addresses:
            raise InputError(
                f"cluster.interface: {socket.gethostname()} has no {interface} with an IPv4 "
                f"address, only {', '.join(addresses)}"
            )
        return addresses[interface]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((other_host, 9))  # sends nothing
        except OSError as error:
            raise InputError(f"no route to {other_host} ({error}): set cluster.interface") from None
        return str(probe.getsockname()[0])


def interface_of(ip: str) -> str | None:
    return next((name for name, address in _addresses().items() if address == ip), None)


def _addresses() -> dict[str, str]:
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found
