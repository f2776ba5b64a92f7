"""Ranks on several hosts, started by torchrun. The hosts share the results folder.

Node 0 writes each group of ranks to an order file, and gathers the results. The other nodes start
torchrun for each order file, until the job's record appears.
"""

import fcntl
import itertools
import json
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from torchrig.core import parent_watchdog
from torchrig.core.files import write_atomic, write_json
from torchrig.core.spec import THREAD_VARIABLES, Spec
from torchrig.worker.rank import Group, run_rank

_SIOCGIFADDR = 0x8915  # Linux's ioctl that gives an interface's IPv4 address


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def lead(spec: Spec, group: Group) -> "subprocess.Popen[bytes]":
    """On node 0, write the next order file, and start this node's ranks."""
    orders_so_far = len(list(spec.scratch.glob("order-*.json")))
    order_file = _order_file(spec, orders_so_far)
    write_json(order_file, {"spec": asdict(spec), "group": asdict(group), "port": free_port()})
    return _start_torchrun(order_file, node=0)


def follow(spec: Spec, node: int) -> None:
    """On every other node, start the ranks of each order in turn, until the job is over."""
    is_run_gone = parent_watchdog.watcher(spec.lock)

    def wait_until(condition: Callable[[], bool]) -> bool:
        """Wait for `condition` and return True, or return False if the job ends first."""
        while not condition():
            time.sleep(0.1)
            has_ended = (spec.scratch / "record.json").exists() or not spec.scratch.exists()
            if has_ended or is_run_gone():
                return False
        return True

    for index in itertools.count():
        order_file = _order_file(spec, index)
        if not wait_until(order_file.exists):
            return
        torchrun = _start_torchrun(order_file, node)
        try:
            if not wait_until(partial(_has_exited, torchrun)):
                return
        finally:
            torchrun.kill()
        if torchrun.returncode:
            _, group, _ = _read_order(order_file)
            write_atomic(lost_file(group), spec.hosts[node])


def lost_file(group: Group) -> Path:
    """Return the file in which a node writes its name if its torchrun fails."""
    return Path(group.scratch) / "lost"


def interface_towards(peer: str) -> str | None:
    """Name the interface that routes to `peer`. gloo's own choice is often the loopback one."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((peer, 9))  # picks a route, and sends nothing
        except OSError:
            return None
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue
            interface_address = socket.inet_ntoa(answer[20:24])  # its place in a `struct ifreq`
            routed_address, _port = probe.getsockname()
            if interface_address == routed_address:
                return name
    return None


def _order_file(spec: Spec, index: int) -> Path:
    return spec.scratch / f"order-{index}.json"


def _read_order(file: Path) -> tuple[Spec, Group, int]:
    """Return the job, the group of ranks to start, and the port at which they meet."""
    order = json.loads(file.read_bytes())
    return Spec(**order["spec"]), Group(**order["group"]), order["port"]


def _has_exited(process: "subprocess.Popen[bytes]") -> bool:
    return process.poll() is not None


def _start_torchrun(order_file: Path, node: int) -> "subprocess.Popen[bytes]":
    """Start this node's ranks, each of which runs this module on the order file."""
    spec, group, port = _read_order(order_file)
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        f"--nnodes={len(spec.hosts)}",
        f"--nproc-per-node={group.ranks // len(spec.hosts)}",
        f"--node-rank={node}",
        f"--master-addr={spec.hosts[0]}",
        f"--master-port={port}",
        *("--module", __name__, str(order_file)),
    ]
    variables = dict(os.environ) | dict.fromkeys(THREAD_VARIABLES, str(spec.threads))
    peer = spec.hosts[1] if node == 0 else spec.hosts[0]
    interface = interface_towards(peer)
    if interface:
        variables.setdefault("GLOO_SOCKET_IFNAME", interface)
    return subprocess.Popen(
        command,
        cwd=order_file.parent,  # where no file of the user's can shadow an import
        env=variables,
        preexec_fn=parent_watchdog.die_with_parent,
    )


if __name__ == "__main__":
    _spec, _group, _ = _read_order(Path(sys.argv[1]))
    run_rank(_spec, _group, int(os.environ["RANK"]))
