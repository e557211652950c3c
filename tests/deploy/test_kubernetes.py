import json
import os
import re
import subprocess
import sys

import pytest

from groupmesh.local.ports import is_listening
from tests.deploy.conftest import manifests, run
from tests.support.builders import ROOT
from tests.support.commands import groupmesh, wait_for

pytestmark = pytest.mark.long


@pytest.fixture
def kubectl(processes, tmp_path):
    etcd, peers, api = (processes.reserve() for _ in range(3))
    urls = [f"--{flag}=http://{etcd}" for flag in ("listen-client-urls", "advertise-client-urls")]
    processes.start(
        "etcd", ["etcd", f"--data-dir={tmp_path}/etcd", f"--listen-peer-urls=http://{peers}", *urls]
    )
    run("openssl", "genrsa", "-out", key := tmp_path / "key")
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters\n")
    flags = {
        "etcd-servers": f"http://{etcd}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": api.split(":")[1],
        "cert-dir": tmp_path,
        "token-auth-file": tmp_path / "tokens",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": "test",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # No controller makes the default one.
    }
    processes.start(
        "api", ["kube-apiserver", *(f"--{flag}={value}" for flag, value in flags.items())]
    )
    command = [
        "kubectl",
        f"--server=https://{api}",
        "--token=secret",
        f"--certificate-authority={tmp_path}/apiserver.crt",
    ]
    command.append(f"--cache-dir={tmp_path}/cache")
    processes.wait_until(lambda: is_listening(api))
    wait_for(
        lambda: (
            not subprocess.run([*command, "get", "--raw=/readyz"], capture_output=True).returncode
        )
    )
    return lambda *arguments, **options: run(*command, *arguments, **options)


def test_a_real_api_server_takes_every_pod_under_restricted_security(
    kubectl, with_components, record_property
):
    for overlay in ("cpu", "gpu", with_components("shared-trainer", "s3", "tls") / "gpu"):
        assert not kubectl("apply", "--validate=strict", "-k", ROOT / "k8s" / overlay).stderr
        # Enforcement applies to pods, and no controller is here to make them.
        for item in (found := manifests(overlay)):
            if spec := item.get("spec", {}).get("template", {}).get("spec"):
                spec.setdefault("volumes", []).append({"name": "data", "emptyDir": {}})
                pod = {
                    "apiVersion": "v1",
                    "kind": "Pod",
                    "metadata": {"name": "p", "namespace": "groupmesh"},
                    "spec": spec,
                }
                kubectl("create", "--dry-run=server", "-f-", input=json.dumps(pod))
    del pod["spec"]["securityContext"]
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        kubectl("create", "--dry-run=server", "-f-", input=json.dumps(pod))
    record_property("figures", f"{len(found)} objects with every component")
    assert "ReadWriteMany" not in json.dumps(found) and "claimName" not in json.dumps(found)
    pods = {
        m["metadata"]["name"]: m["spec"]["template"] for m in found if m["kind"] == "Deployment"
    }
    for name, pod in pods.items():
        (container,) = pod["spec"]["containers"]
        assert container["image"] in ("groupmesh:cpu", "groupmesh:gpu"), name
        assert "GROUPMESH_TLS_CA" in {entry["name"] for entry in container["env"]}, name
        assert container["livenessProbe"].get("httpGet", {"scheme": "HTTPS"})["scheme"] == "HTTPS"


def test_an_update_needs_no_spare_gpu():
    strategies = {
        item["metadata"]["name"]: item["spec"].get("strategy", {}).get("rollingUpdate")
        for item in manifests("gpu")
        if "nvidia.com/gpu" in json.dumps(item)
    }
    old_first = {"maxSurge": 0, "maxUnavailable": 1}
    assert strategies == {"engine": old_first, "example-trainer": old_first}


@pytest.mark.parametrize("components", [(), ("shared-trainer",)])
def test_the_manifests_own_commands_make_a_mesh_for_the_typescript_example(
    processes, tiny, tmp_path, with_components, components, record_property
):
    found = manifests(with_components(*components) / "cpu")
    pods = {
        m["metadata"]["name"]: m["spec"]["template"]
        for m in found
        if m["kind"] in ("Deployment", "StatefulSet")
    }
    stores = {
        m["metadata"]["name"]: m["data"] | {"MODEL": str(tiny())}
        for m in found
        if m["kind"] == "ConfigMap"
    }
    stores |= {"admin": {"GROUPMESH_TOKEN": "admin"}, "redis": {"password": "password"}}
    services = {m["metadata"]["name"]: m["spec"] for m in found if m["kind"] == "Service"}
    # Pods have addresses of their own. Here each of their ports becomes one on loopback.
    places = {
        f"{name}:{port['port']}": processes.reserve()
        for name, spec in services.items()
        for port in spec["ports"]
    } | {"example-trainer:8080": processes.reserve()}

    def start(name):
        labels, (container,) = pods[name]["metadata"]["labels"], pods[name]["spec"]["containers"]
        assert name not in services or services[name]["selector"].items() <= labels.items()
        environment = {}

        def local(text):
            text = re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], text).replace(
                "0.0.0.0", name
            )
            text = re.sub(r"[a-z][a-z-]*:\d{4}\b", lambda m: places[m[0]], text)
            text = re.sub(
                r"(^|=)/(storage|tmp|data)\b(?!/pytest)", lambda m: f"{m[1]}{tmp_path}/{m[2]}", text
            )
            return places["redis:6379"].split(":")[1] if text == "6379" else text

        for source in container.get("envFrom", ()):
            environment |= stores[next(iter(source.values()))["name"]]
        for entry in container.get("env", ()):
            source = entry.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                environment[entry["name"]] = stores[secret["name"]][secret["key"]]
            elif field := source.get("fieldRef"):
                known = {f"metadata.labels['{key}']": value for key, value in labels.items()}
                environment[entry["name"]] = (known | {"status.podIP": "127.0.0.1"})[
                    field["fieldPath"]
                ]
            else:
                environment[entry["name"]] = local(entry["value"])
        program = (
            [*container["command"], "--bind", "127.0.0.1"]
            if "command" in container
            else [sys.executable, "-m", "groupmesh"]
        )
        processes.start(
            name,
            [*program, *map(local, container["args"])],
            environment | {"GLOO_SOCKET_IFNAME": "lo"},
        )

    def is_healthy(name):
        return not subprocess.run(
            ["curl", "-fs", f"http://{places[f'{name}:8080']}/healthz"], capture_output=True
        ).returncode

    for folder in ("data", "tmp"):
        (tmp_path / folder).mkdir()
    for name in (name for name in pods if not name.startswith("example-")):
        start(name)
    admin = os.environ | {
        "GROUPMESH_TOKEN": "admin",
        "GROUPMESH_ADDRESS": places["coordinator:7470"],
    }
    processes.wait_until(lambda: is_healthy("coordinator"))
    groupmesh("teams", "set", "example", env=admin)
    tokens = {
        f"{role.upper()}_TOKEN": groupmesh(
            "teams", "token", role, "--team=example", env=admin
        ).stdout.strip()
        for role in ("member", "worker")
    }
    stores["example-worker"] = {"GROUPMESH_TOKEN": tokens["WORKER_TOKEN"]}
    start("example-agent-loop")
    start("example-trainer")

    example = ROOT / "examples/typescript"
    run("npm", "install", "--silent", cwd=example)
    run("npm", "run", "build", cwd=example)
    arguments = places["coordinator:7470"], "example", tiny()
    shown = run(
        "npm", "start", "--", *arguments, cwd=example, env=os.environ | tokens, timeout=200
    ).stdout
    assert "RUN_STATE_SUCCEEDED step 3 0." in shown
    start("example-reward")
    processes.wait_until(lambda: all(is_healthy(name) for name in services if name != "redis"))
    record_property("figures", shown.splitlines()[-1])
