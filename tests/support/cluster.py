"""A real Ray cluster whose nodes each have a network namespace, an address and a loopback of their own."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.project import eventually

ADDRESSES = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
HEAD = f"{ADDRESSES[0]}:6379"
CPUS, GPUS = 2, 2

_STATE = """
import json, ray
ray.init(%r, logging_level="ERROR")
groups = [group["state"] for group in ray.util.placement_group_table().values()]
nodes = sum(node["Alive"] for node in ray.nodes())
print(json.dumps({"nodes": nodes, "groups": groups, "free": ray.available_resources()}))
"""


def _ip(*commands, within=None):
    for command in commands:
        subprocess.run(
            [*(["nsenter", f"--net=/proc/{within}/ns/net"] if within else []), "ip", *command.split()], check=True
        )


def kill_tree(pid):
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Cluster:
    """The head shares the tests' namespace, as a driver shares its node's. There is no route to anywhere else."""

    def __init__(self, home):
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.variables = {
            "HOME": str(home),
            "RAY_TMPDIR": tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"], prefix=""),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_health_check_timeout_ms": "3000",  # By default Ray takes a minute to notice a silent node.
            "RAY_enable_worker_prestart": "false",
            "RAY_prestart_worker_first_driver": "false",
        }
        self._log = (home / "nodes.log").open("w")
        self._nodes = {}

    def start(self):
        _ip("link add ramet0 type bridge", f"addr add {ADDRESSES[0]}/24 dev ramet0", "link set ramet0 up")
        for index in range(len(ADDRESSES)):
            self._start_node(index)

    def _start_node(self, index):
        role = "--head --port 6379 --include-dashboard false" if index == 0 else f"--address {HEAD}"
        options = (
            f"--node-ip-address {ADDRESSES[index]} --num-cpus {CPUS} --num-gpus {GPUS} --object-store-memory 80000000"
        )
        start = ["sh", "-c", f'read _; exec "$0" start --block {role} {options}', Path(sys.executable).with_name("ray")]
        node = self._nodes[index] = subprocess.Popen(
            ["unshare", "--net", *start] if index else start,
            env=os.environ | self.variables | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        if index:
            assert eventually(
                lambda: Path(f"/proc/{node.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
            )
            _ip(
                f"link add node{index} type veth peer name eth0 netns {node.pid}",
                f"link set node{index} master ramet0 up",
            )
            _ip("link set lo up", f"addr add {ADDRESSES[index]}/24 dev eth0", "link set eth0 up", within=node.pid)
        node.stdin.close()
        # One at a time, or two would pick the same names for their sockets.
        log = Path(self._log.name)
        assert eventually(lambda: log.read_text().count("Ray runtime started") > index, 100), log.read_text()

    def state(self):
        result = subprocess.run(
            [sys.executable, "-c", _STATE % HEAD], env=os.environ | self.variables, capture_output=True, timeout=100
        )
        return json.loads(result.stdout.splitlines()[-1]) if result.returncode == 0 else {}

    def kill(self, address):
        """As when its power fails: its peers are not told."""
        index = ADDRESSES.index(address)
        _ip(f"link set node{index} down")
        node = self._nodes.pop(index)
        kill_tree(node.pid)
        node.wait()

    def stop(self):
        for node in self._nodes.values():
            kill_tree(node.pid)
            node.wait()
        self._log.close()
        # A dead node's namespace, and with it its link, lasts as long as it has unanswered connections.
        for index in range(1, len(ADDRESSES)):
            with suppress(subprocess.CalledProcessError):
                _ip(f"link del node{index}")
        _ip("link del ramet0")


@contextmanager
def running_cluster(home):
    cluster = Cluster(home)
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()
