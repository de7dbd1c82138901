"""A real Ray cluster on this machine, in a network that has loopback alone. Also for benchmarks/training/cluster.py."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Ray listens on every interface, and it and AWS clients look for cloud metadata. Nothing outlives the namespace.
OFFLINE = ("bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc", "--die-with-parent")
ADDRESS = "127.0.0.1:6379"


def offline_env():
    return os.environ | {
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
    }


def require_offline():
    others = {
        name for name, addresses in psutil.net_if_addrs().items() for a in addresses if a.family == socket.AF_INET
    }
    assert others == {"lo"}, f"run this under {' '.join(OFFLINE)}"


class Nodes:
    """Each node has a temporary folder of its own, and its name in $NODE."""

    def __init__(self, folder):
        self.folder, self._processes = folder, {}

    def start(self, name):
        """The first is the head."""
        (own := self.folder / name).mkdir()
        ports = 20_000 + 500 * len(self._processes)
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", "--num-cpus=0"]
        command += [
            "--node-ip-address=127.0.0.1",
            f"--object-store-memory={80 << 20}",
            f"--plasma-directory={self.folder}",
        ]
        command += [f"--min-worker-port={ports}", f"--max-worker-port={ports + 499}", "--dashboard-agent-listen-port=0"]
        command += [f"--resources={json.dumps({name: 1})}"]
        head = ["--head", "--include-dashboard=false", f"--temp-dir={self.folder / 'ray'}"]
        command += [f"--address={ADDRESS}"] if self._processes else head
        env = os.environ | {"NODE": name, "TMPDIR": str(own), "PYTHONUNBUFFERED": "1"}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1" if self._processes else "0"  # at 0, a node refuses to join
        with (log := self.folder / f"{name}.log").open("w") as output:
            process = self._processes[name] = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        while "--block" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)

    def kill(self, name):
        """As a power cut would: all its processes stand still before the first one dies."""
        root, stopped = psutil.Process(self._processes[name].pid), set()
        while running := {root, *root.children(recursive=True)} - stopped:
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            stopped |= running
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._processes[name].wait()

    def close(self):
        for name, process in self._processes.items():
            if process.poll() is None:
                self.kill(name)


@contextmanager
def cluster(*names):
    require_offline()
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # short, since it holds Unix sockets
        nodes = Nodes(Path(folder))
        try:
            for name in names:
                nodes.start(name)
            yield nodes
        finally:
            nodes.close()
