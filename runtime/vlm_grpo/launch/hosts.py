"""A host map: a YAML file that lists each node's name and address, in rank order."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import Finding, InputError, excerpt, raise_errors
from vlm_grpo.core.network import ip_of, is_address, is_only_local

_FORM = (
    "Write one `name: address` line per node, or `name: {address: 10.0.0.1, devices: 8}`. List the master first."
)


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    devices: int | None
    line: int


def read_hosts(path: Path) -> list[Host]:
    try:
        # Not yaml.load, which would keep only the last of two equal names, and would read `no` as false.
        root = yaml.compose(read_text(path, "host map"), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        message = f"This is not valid YAML: {getattr(error, 'problem', None) or 'it cannot be read'}."
        raise InputError("bad-hosts", message, _FORM, str(path), mark and mark.line + 1) from error
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise InputError("bad-hosts", "The file is not a map of names to addresses.", _FORM, str(path))
    hosts = [_host(key, value, path) for key, value in root.value]
    raise_errors(
        Finding("error", "bad-hosts", *problem, str(path), host.line) for host, problem in _problems(hosts)
    )
    return hosts


def _host(key: yaml.Node, value: yaml.Node, path: Path) -> Host:
    line = key.start_mark.line + 1
    pairs = value.value if isinstance(value, yaml.MappingNode) else [(yaml.ScalarNode("", "address"), value)]
    if all(isinstance(node, yaml.ScalarNode) for pair in pairs for node in (key, *pair)):
        fields = {name.value: text.value for name, text in pairs}
        address, devices = fields.pop("address", ""), fields.pop("devices", None)
        is_count = devices is None or (devices.isdecimal() and len(devices) < 6 and int(devices) > 0)
        if address and is_count and not fields:
            return Host(key.value, address, devices and int(devices), line)
    raise InputError("bad-hosts", "This line does not describe a node.", _FORM, str(path), line)


def _problems(hosts: list[Host]) -> Iterator[tuple[Host, tuple[str, str]]]:
    names: dict[str, Host] = {}
    addresses: dict[object, Host] = {}
    counted = next((host for host in hosts if host.devices), None)
    for host in hosts:
        if not is_address(host.name) and not host.name.isdecimal():
            yield host, (f"{excerpt(host.name)} is not a node's name.", "Use letters, digits, '.', '-' and '_'.")
        elif (first := names.setdefault(host.name, host)) is not host:
            yield host, (f"The name {host.name} is also on line {first.line}.", "List each node once.")
        if not is_address(host.address):
            fix = "Write only an IP address or a host name. Set the port with --master_port."
            yield host, (f"{excerpt(host.address)} is not an address.", fix)
        elif (first := addresses.setdefault(ip_of(host.address) or host.address.lower(), host)) is not host:
            yield host, (f"The address {host.address} is also on line {first.line}.", "List each node once.")
        elif len(hosts) > 1 and is_only_local(host.address):
            role = "master" if host is hosts[0] else "node"
            message = (
                f"The {role}'s address {host.address} is loopback or unspecified, so no other node reaches it."
            )
            yield host, (message, "Use its address on the network that the nodes share (`hostname -I`).")
        if counted and host.devices not in (None, counted.devices):
            message = (
                f"The device counts are unequal: {host.devices} here, {counted.devices} on line {counted.line}."
            )
            yield host, (message, "Every node runs the same number of ranks. Set all counts to the lowest one.")
