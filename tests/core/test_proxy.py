from groupmesh.rpc.chat_server import _proxy_for


def test_a_chat_server_is_reached_through_the_proxy_unless_it_is_local_or_exempt(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", "inside.test")
    hosts = "judge.test", "a.inside.test", "127.0.0.1:8000", "localhost"
    found = [_proxy_for(f"https://{host}/v1") for host in hosts]
    assert found == ["http://proxy.test:3128", None, None, None]
