"""Checks whether the nodes can reach the master that the user names. Must run on a bare Python 3.8."""

from __future__ import annotations

import argparse
import socket
import time
from typing import Any

from vlm_grpo.core.findings import Finding
from vlm_grpo.core.network import (
    DEFAULT_PORT,
    bracketed,
    count,
    interface_towards,
    is_address,
    is_only_local,
    port_number,
)

_DEFAULTS = {"master_port": DEFAULT_PORT, "node_rank": None, "nnodes": 2, "wait": 30}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("rendezvous", "Run the check on all nodes at the same time.")
    for name, kind, metavar, help in (
        ("master_addr", str, "HOST", "test the connection to this master; no other host is contacted"),
        ("master_port", port_number, "PORT", f"default: {DEFAULT_PORT}"),
        ("node_rank", int, "N", "0 listens at the master's address; any other rank, or no rank, connects to it"),
        ("nnodes", count, "N", "number of nodes, including the master; default: 2"),
        ("wait", count, "SECONDS", "how long to listen, or to keep trying; default: 30"),
    ):
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        group.add_argument(*spellings, type=kind, metavar=metavar, help=help)


def parse_options(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    options = parser.parse_args(arguments)
    for name, default in _DEFAULTS.items():
        if getattr(options, name) is None:
            setattr(options, name, default)
        elif options.master_addr is None:
            parser.error(f"--{name} needs --master_addr")
    if options.master_addr is not None and not is_address(options.master_addr):
        parser.error(f"--master_addr {options.master_addr!r} must be only an IP address or a host name")
    return options


def check_rendezvous(options: argparse.Namespace) -> tuple[dict[str, Any], list[Finding]]:
    master, port = options.master_addr, options.master_port
    report: dict[str, Any] = {"master": f"{bracketed(master)}:{port}", "ok": False}
    try:
        family, _, _, _, address = socket.getaddrinfo(master, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        return report, [_failed(f"The name {master} does not resolve ({error}).", "Use the master's IP address.")]
    report.update(address=address[0], interface=interface_towards(master))
    deadline = time.monotonic() + options.wait
    if options.node_rank == 0:
        report["peers"] = []
        problem = _listen(family, address, options.nnodes - 1, deadline, report["peers"])
    else:
        problem = _connect(master, port, deadline)
    report["ok"] = problem is None
    findings = [_failed(f"{report['master']}: {problem[0]}", problem[1])] if problem else []
    if options.nnodes > 1 and is_only_local(str(address[0])):
        message = f"On this machine, {master} resolves to {address[0]}, which no other node can reach."
        fix = "Use the master's address on the shared network (`hostname -I`), or correct /etc/hosts."
        findings.append(Finding("warning", "loopback-master", message, fix))
    return report, findings


def _listen(family: int, address: Any, expected: int, deadline: float, peers: list[str]) -> tuple[str, str] | None:
    try:
        server = socket.create_server(address, family=family, backlog=max(expected, 128))
    except OSError as error:
        fix = "Run --node_rank 0 on the machine that has this address, with a port that is free."
        return f"cannot listen there ({error.strerror}).", fix
    with server:
        while len(peers) < expected:
            server.settimeout(max(0.01, deadline - time.monotonic()))
            try:
                connection, peer = server.accept()
            except socket.timeout:  # noqa: UP041 - Python 3.8
                message = (
                    f"only {len(peers)} of {expected} other node(s) connected ({', '.join(peers) or 'none'})."
                )
                return message, "Run this check on every node at the same time, and open the port in the firewall."
            connection.close()
            peers.append(peer[0])
    return None


def _connect(master: str, port: int, deadline: float) -> tuple[str, str] | None:
    """Connects without sending any data, because the listener may belong to a real run."""
    while True:
        try:
            socket.create_connection((master, port), max(1.0, deadline - time.monotonic())).close()
            return None
        except OSError as error:
            if time.monotonic() + 0.5 < deadline:
                time.sleep(0.5)
            elif isinstance(error, ConnectionRefusedError):
                fix = "Run this check on the master at the same time, with --node_rank 0."
                return "the machine answers, but nothing listens on the port.", fix
            else:
                fix = "Check the address, the route and the firewall. Containers need the host's network."
                return f"no connection ({error.strerror or error}).", fix


def _failed(message: str, fix: str) -> Finding:
    return Finding("error", "rendezvous-failed", message, fix)
