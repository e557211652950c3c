"""Hosts made of network and mount namespaces, on a switch that is joined to no other network."""

import os
import shutil
import subprocess
from contextlib import suppress

import psutil

from groupmesh.process.tether import tethered
from tests.support.certificates import certificate
from tests.support.commands import GROUPMESH


def _holder(*flags):
    command = ["unshare", *flags, "sh", "-c", "echo ready; exec sleep infinity"]
    process = subprocess.Popen(tethered(*command), stdout=subprocess.PIPE)
    assert process.stdout.readline(), "this needs the right to make namespaces"
    return process


class Network:
    def __init__(self, folder):
        self.folder, self.hosts, self._switch = folder, [], _holder("--net")
        #: Each host sees its own disk here.
        self.disk = folder / "disk"
        self.disk.mkdir()
        self.ip("link add name switch type bridge", "link set switch up")
        self.certificates = folder / "certificates"
        self.certificates.mkdir()
        certificate(self.certificates, "DNS:groupmesh", *(f"IP:10.77.0.{n}" for n in range(1, 10)))

    def ip(self, *commands):
        for command in commands:
            subprocess.run(
                ["nsenter", f"-t{self._switch.pid}", "-n", "ip", *command.split()], check=True
            )

    def add(self, name):
        self.hosts.append(Host(self, name, f"10.77.0.{len(self.hosts) + 1}"))
        return self.hosts[-1]

    def close(self):
        for host in self.hosts:
            host.lose()
        self._switch.kill()
        self._switch.communicate()


class Host:
    def __init__(self, network, name, address):
        self.network, self.name, self.address = network, name, address
        self._holder, self._started = _holder("--net", "--mount"), []
        self.enter = ["nsenter", f"-t{self._holder.pid}", "-n", "-m", "--wd=/"]
        self.disk = network.folder / "disks" / name
        self.disk.mkdir(parents=True)
        network.ip(
            f"link add name to-{name} type veth peer name eth0 netns {self._holder.pid}",
            f"link set to-{name} master switch up",
        )
        for command in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            subprocess.run([*self.enter, "ip", *command.split()], check=True)
        subprocess.run([*self.enter, "mount", "--bind", self.disk, network.disk], check=True)
        certificate = str(network.certificates / "public.crt")
        self.environment = os.environ | {
            "GROUPMESH_CACHE": str(network.disk / "cache"),
            "TMPDIR": str(network.disk),
            "GROUPMESH_TLS_KEY": str(network.certificates / "private.key"),
            "GROUPMESH_TLS_NAME": "groupmesh",
            **dict.fromkeys(("GROUPMESH_TLS_CERT", "GROUPMESH_TLS_CA"), certificate),
        }

    def start(self, name, *command, **variables):
        with (log := self.network.folder / f"{self.name}.{name}.log").open("ab") as file:
            whole = tethered(*self.enter, *map(str, command), with_descendants=True)
            options = {"stdout": file, "stderr": file, "start_new_session": True}
            self._started.append(
                subprocess.Popen(whole, env=self.environment | variables, **options)
            )
        return log

    def serve(self, role, *arguments, **variables):
        return self.start(role, *GROUPMESH, "serve", role, *arguments, **variables)

    def run(self, *command, code=0, **variables):
        whole, environment = [*self.enter, *map(str, command)], self.environment | variables
        result = subprocess.run(whole, env=environment, capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return result

    def connect(self, is_connected):
        self.network.ip(
            f"link set to-{self.name} {'master switch' if is_connected else 'nomaster'}"
        )

    def lose(self):
        """Its cable goes first, so that no peer hears a connection close. Its disk goes too."""
        if self._holder.poll() is not None:
            return
        self.connect(False)
        for process in (*self._started, self._holder):
            with suppress(psutil.Error):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.Error):
                        each.kill()
            process.communicate()
        shutil.rmtree(self.disk, ignore_errors=True)
