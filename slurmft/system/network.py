"""Which of a host's addresses the run uses."""

import socket

import psutil

from slurmft.errors import InputError


def own_ip(interface: str, other_host: str) -> str:
    """Returns the address of `interface`, or else this host's on the route to `other_host`."""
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
            probe.connect((other_host, 9))  # This sends nothing.
        except OSError as error:
            raise InputError(f"no route to {other_host} ({error}): set cluster.interface") from None
        return str(probe.getsockname()[0])


def interface_of(ip: str) -> str | None:
    return next((name for name, address in _addresses().items() if address == ip), None)


def _addresses() -> dict[str, str]:
    """Maps each interface that has an IPv4 address to its first one."""
    return {
        name: found.address
        for name, addresses in psutil.net_if_addrs().items()
        for found in reversed(addresses)
        if found.family == socket.AF_INET
    }
