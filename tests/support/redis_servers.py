"""A real Redis, configured as `train` does it."""

from groupmesh.local.ports import Ports, is_listening
from groupmesh.local.redis_server import configure_redis
from groupmesh.local.supervisor import Supervisor


class RedisServer:
    def __init__(self, folder, data=None):
        self._ports, self._supervisor = Ports(), Supervisor(folder)
        self.address = self._ports.reserve()
        self.command, self.url = configure_redis(
            self.address, data or folder / 'a "data" földer', folder
        )

    def start(self):
        self._supervisor.start("redis", self.command)
        self._supervisor.wait_until(lambda: is_listening(self.address))

    def kill(self):
        self._supervisor.stop(["redis"], grace_seconds=0)
