"""Network addresses and interfaces. This module must run on a bare Python 3.8. It sends no packets."""

from __future__ import annotations

import fcntl
import ipaddress
import re
import socket
import struct
import sys
from argparse import ArgumentTypeError
from contextlib import suppress

DEFAULT_PORT = 29500
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def ip_of(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def is_address(text: str) -> bool:
    """Whether the text is an IP address or a host name, with no port."""
    labels = text.rstrip(".").split(".")
    is_name = all(re.fullmatch(r"\w[\w-]{0,62}", label, re.ASCII) for label in labels) and not labels[-1].isdigit()
    return ip_of(text) is not None or (is_name and len(text) <= 253)


def is_only_local(address: str) -> bool:
    """Whether the address always refers to the local machine, as localhost, 127.0.0.1 and 0.0.0.0 do."""
    ip = ip_of(address)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified if ip else address.lower().split(".")[0] == "localhost"


def bracketed(address: str) -> str:
    """Put an IPv6 address in brackets, as required before `:PORT`."""
    return f"[{address}]" if ":" in address else address


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def interface_towards(master: str) -> str | None:
    """The network interface through which this machine reaches the master.

    Returns None if the interface is unknown. The lookup works only on Linux and with IPv4.
    """
    if sys.platform != "linux":
        return None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((master, DEFAULT_PORT))  # for UDP, connect only looks up the route
        except (OSError, UnicodeError):
            return None
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # an interface with no address
                if fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))[20:24] == own:
                    return name
    return None


def port_number(text: str) -> int:
    return _whole_number(text, 1, 65535)


def count(text: str) -> int:
    return _whole_number(text, 1, 100_000)


def count_or_zero(text: str) -> int:
    return _whole_number(text, 0, 100_000)


def _whole_number(text: str, lowest: int, highest: int) -> int:
    if not (text.isdecimal() and lowest <= int(text) <= highest):
        raise ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
    return int(text)
