"""Hosts as namespaces, joined by a switch that is one too. Each lives as long as a process of the test's."""

import contextlib
import ctypes
import os
import shutil
import subprocess

from tests.skipping import skip_outside_ci


def need_root(*programs):
    if os.geteuid():
        skip_outside_ci("network namespaces need root")
    if missing := [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]:
        skip_outside_ci(f"{', '.join(missing)} not installed: run `CI=true make servers` as root")
    if subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        skip_outside_ci("this machine does not let root make network namespaces")


class Host:
    def __init__(self, name):
        command = ["unshare", "--net", "--uts", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.name, self.pid = name, self._holder.pid
        self.within = ("nsenter", f"--target={self.pid}", "--net", "--uts")
        self.run(f"hostname {name} && ip link set lo up")

    def run(self, script):
        subprocess.run([*self.within, "sh", "-c", script], check=True)

    @contextlib.contextmanager
    def entered(self):
        """Moves the calling thread to this host, and so every process that it starts meanwhile."""

        def enter(namespaces):
            for namespace in namespaces:
                assert not ctypes.CDLL(None).setns(namespace.fileno(), 0)

        with contextlib.ExitStack() as stack:
            home, here = (
                [stack.enter_context(open(f"/proc/{process}/ns/{kind}", "rb")) for kind in ("net", "uts")]
                for process in ("thread-self", self.pid)
            )
            stack.callback(enter, home)
            enter(here)
            yield

    def close(self):
        self._holder.communicate()


class Network:
    """The switch has the address 10.77.0.1, and is where etcd and the person at the keyboard are."""

    address = "10.77.0.1"

    def __init__(self):
        self.switch = Host("switch")
        self.switch.run(f"ip link add lan type bridge && ip addr add {self.address}/24 dev lan")
        self.switch.run("ip link set lan up")
        self.hosts = []

    def add(self, name):
        self.hosts.append(host := Host(name))
        host.address = f"10.77.0.{1 + len(self.hosts)}"
        self.switch.run(f"ip link add to-{name} type veth peer name eth0 netns {host.pid}")
        self.switch.run(f"ip link set to-{name} master lan up")
        host.run(f"ip addr add {host.address}/24 dev eth0 && ip link set eth0 up")
        return host

    def cut_off(self, host):
        """Packets vanish on their way in, at both ends, so that no sender gets an error."""
        for other in (self.switch, *self.hosts):
            match = "iifname eth0" if other is host else f"ip saddr {host.address}"
            other.run(
                f"nft 'table ip cut {{ chain in {{ type filter hook input priority 0; {match} drop; }}; }}'"
            )

    def heal(self):
        for host in (self.switch, *self.hosts):
            host.run("nft delete table ip cut")

    def close(self):
        for host in (self.switch, *self.hosts):
            host.close()
