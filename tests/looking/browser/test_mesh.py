import subprocess

import pytest

from groupmesh.local.ports import Ports, is_listening
from tests.shared_mesh.conftest import started
from tests.support.certificates import certificate
from tests.support.commands import Project, wait_for
from tests.support.engines import VLLM, WIDE_HEADS
from tests.support.models import make_model


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_mesh_with_tls(browse, expect, tmp_path, request):
    """GROUPMESH_TEST_VLLM gives it a vLLM engine."""
    public, private = certificate(tmp_path, "IP:127.0.0.1")
    model = make_model(tmp_path / "model", **WIDE_HEADS)
    project = Project(tmp_path / "project", model, eval__every=2)
    (project.folder / "broken.py").write_text("def compute_score(solution_str, **_): return {}[1]")
    flags = ("engine.kind=vllm", f"engine.command={VLLM}") if VLLM else ()
    with started(tmp_path, model, "--team=red", "--port=0", *flags) as mesh:
        (client := mesh.client("red")).submit(project.config, ["trainer.steps=100000"], "live")
        client.submit(project.config, ["reward=broken.py"], "broken")
        # `up` has no TLS, so the page goes through a second coordinator that has.
        first, address = mesh.find("groupmesh_services.coordinator"), (ports := Ports()).reserve()
        tls = {"GROUPMESH_TLS_CERT": public, "GROUPMESH_TLS_KEY": private}
        command = [*first.cmdline(), f"--listen={address}", "--http=127.0.0.1:0"]
        second = subprocess.Popen(command, env=first.environ() | tls)
        request.addfinalizer(lambda: (second.kill(), second.wait(), ports.release()))
        wait_for(lambda: is_listening(address))
        token = mesh.token("red.member")
        page = browse(GROUPMESH_ADDRESS=address, GROUPMESH_TOKEN=token, GROUPMESH_TLS_CA=public)
        expect(page.locator("#state")).to_have_text("failed", timeout=120_000)
        expect(page.locator("#about")).to_contain_text("KeyError")
        page.choose("live")
        expect(page.locator("#live")).to_contain_text("Groups to sample")
        expect(page.reading("Held-out accuracy")).not_to_contain_text("step 0:")
        page.shoot("mesh")
        page.tab("Won and lost")
        expect(page.locator("#changed")).to_contain_text("on 12 prompts")
        page.tab("Search")
        page.locator("#found a").first.click()
        expect(page.locator("article")).to_have_count(8)
        page.get_by_text("Follow this prompt").click()
        expect(page.locator("#visits tbody tr").first).to_be_visible()
        second.kill()
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
