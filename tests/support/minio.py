"""A real MinIO with one bucket. `make check-cluster` installs it."""

import os
import shutil
import subprocess

import pytest

from tests.support.builders import ROOT
from tests.support.commands import wait_for

STORAGE = "s3://bucket/mesh"
_ROOT_KEYS = ("operator", "operator-secret")


class Minio:
    def __init__(self, folder, address, enter=(), certificates=None):
        """`enter` goes before each command. `certificates` has public.crt and private.key."""
        if not shutil.which("minio"):
            pytest.skip("needs MinIO, which `make check-cluster` installs")
        self.folder, self.address, self._enter, self._certificates = (
            folder,
            address,
            enter,
            certificates,
        )
        self.url = f"http{'s' * bool(certificates)}://{address}"
        self._trust = {}
        if certificates:
            self._trust = dict.fromkeys(
                ("AWS_CA_BUNDLE", "SSL_CERT_FILE"), f"{certificates}/public.crt"
            )
        self.start()
        self._client("mb", "own/bucket")

    def start(self):
        settings = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), _ROOT_KEYS, strict=True))
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "1"}
        command = [*self._enter, "minio", "server", "--quiet", f"--address={self.address}"]
        command += [
            f"--certs-dir={self._certificates or self.folder / 'none'}",
            self.folder / "data",
        ]
        self.process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL
        )
        wait_for(lambda: self._client("ls", "own", check=False).returncode == 0)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def environment(self, team=None):
        """Returns the operator's variables, or those of a new user with a team's policy."""
        key, secret = (f"team-{team}", f"{team}-secret-key") if team else _ROOT_KEYS
        if team:
            policy = (ROOT / "k8s/s3/team-policy.json").read_text()
            policy = (
                policy.replace("BUCKET", "bucket").replace("PREFIX", "mesh").replace("TEAM", team)
            )
            (file := self.folder / f"{team}.json").write_text(policy)
            self._client("admin", "user", "add", "own", key, secret)
            self._client("admin", "policy", "create", "own", team, file)
            self._client("admin", "policy", "attach", "own", team, "--user", key)
        keys = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
        return (
            keys | self._trust | {"AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}
        )

    def listed(self):
        listed = self._client("find", "own/bucket").stdout.split()
        return sorted(key.removeprefix("own/bucket/mesh/") for key in listed)

    def _client(self, *arguments, check=True):
        own = self.url.replace("://", f"://{':'.join(_ROOT_KEYS)}@")
        command = [*self._enter, "mc", f"--config-dir={self.folder / 'mc'}", *arguments]
        environment = os.environ | self._trust | {"MC_HOST_own": own}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stderr
        return result
