"""Who may look and who may press, on real servers that these tests start."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from elasticboard.server.access import NEEDS_TOKEN, Access, Visit, is_loopback
from elasticboard.server.process import Dashboard, ServeError
from tests.board.builder import recovered
from tests.board.conftest import no_module_leaks
from tests.board.driving import panel_serve, running
from tests.waiting import wait_for

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}
EVERYTHING = ("/elasticboard", "/metrics", "/static/js/bokeh.min.js", "/elasticboard/metadata")


def token_of(url):
    return parse_qs(urlsplit(url).query)["token"][0]


def get(server, path, body=None, **headers):
    """`server` is a URL, or the path of a Unix socket."""
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(server).port or 1, timeout=60)
    if server.startswith("/"):
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(server)
    connection.request("POST" if body else "GET", path, body, headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def cookies(response):
    return "; ".join(line.partition(";")[0] for line in response.headers.get_all("Set-Cookie"))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    recovered(name='a"b\nc').write(folder)
    return folder


@pytest.fixture(scope="module")
def url(log, tmp_path_factory):
    with no_module_leaks(), panel_serve(tmp_path_factory.mktemp("server"), source=log) as url:
        yield url


def test_plain_panel_serve_listens_on_loopback_only(url):
    port = urlsplit(url).port
    bound = {
        connection.laddr.ip
        for child in psutil.Process().children()
        for connection in child.net_connections()
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
    }
    assert bound == {"127.0.0.1"}


@pytest.mark.parametrize("path", EVERYTHING)
def test_on_loopback_anyone_may_look_but_not_under_a_foreign_name(url, path):
    assert get(url, path).status == 200
    assert get(url, path, Host="rebound.invalid").status == 403
    assert get(url, f"{path}?token={token_of(url)}", Host="proxy.invalid").status == 200


def test_a_web_socket_must_come_from_the_pages_own_origin(url):
    own = f"http://{urlsplit(url).netloc}"
    assert get(url, "/elasticboard/ws", Origin=own, **UPGRADE).status == 101
    for other in ("http://other.invalid", "http://127.0.0.1:1", "null"):
        assert get(url, f"/elasticboard/ws?token={token_of(url)}", Origin=other, **UPGRADE).status == 403


def test_a_tunnel_on_another_port_works(url):
    tunnel = {"Host": "localhost:18080", "Origin": "http://localhost:18080"}
    assert get(url, "/elasticboard/ws", **tunnel, **UPGRADE).status == 101


def test_metrics_are_prometheus_text(url):
    families = text_string_to_metric_families(get(url, "/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    values = {(sample.name, sample.labels.get("state")): sample.value for sample in samples}
    assert {(sample.labels["job_id"], sample.labels["name"]) for sample in samples} == {("job-1", 'a"b\nc')}
    assert values["elasticboard_world_size", None] == 2
    assert values["elasticboard_step", None] == 150
    assert values["elasticboard_steps_at_risk", None] == 100
    assert values["elasticboard_steps_per_second", None] == 0
    assert (values["elasticboard_job_state", "lost"], values["elasticboard_job_state", "running"]) == (1, 0)


def test_off_loopback_everything_needs_the_token(log, tmp_path, no_leaks):
    # A Unix socket counts as "any other address", and opens nothing to the network.
    with tempfile.TemporaryDirectory() as short:
        path = f"{short}/board"
        with panel_serve(tmp_path, "--unix-socket", path, "--use-xheaders", source=log) as url:
            token = token_of(url)
            cookie = cookies(get(path, f"/elasticboard?token={token}"))
            for route in EVERYTHING:
                refused = get(path, route, **{"X-Real-Ip": "127.0.0.1"})
                assert (refused.status, refused.text.strip()) == (403, NEEDS_TOKEN)
                assert get(path, f"{route}?token=wrong").status == 403
                assert get(path, route, Cookie=cookie).status == 200
                assert get(path, route, Authorization=f"Bearer {token}").status == 200
            assert get(path, "/elasticboard/ws", **UPGRADE).status == 403
            assert get(path, "/elasticboard/ws", Cookie=cookie, **UPGRADE).status == 101


def test_panels_own_login_stands_in_for_the_token(log, tmp_path, no_leaks):
    with panel_serve(tmp_path, "--basic-auth", "sesame", "--cookie-secret", "test", source=log) as url:
        assert "login" in get(url, "/elasticboard").headers["Location"]
        assert [get(url, route).status for route in EVERYTHING[1:]] == [403] * 3
        assert get(url, f"/metrics?token={token_of(url)}").status == 200
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        cookie = cookies(get(url, "/login", "username=me&password=sesame", **form))
        assert [get(url, route, Cookie=cookie).status for route in EVERYTHING] == [200] * 4


def test_serve_takes_a_prefix_a_public_name_and_a_fixed_token(log, tmp_path, no_leaks):
    options = ["--port", "0", "--prefix", "/jobs/board", "--allow-origin", "board.invalid"]
    command = [sys.executable, "-m", "elasticboard", "serve", str(log), *options]
    environment = os.environ | {"ELASTICBOARD_TOKEN": "chosen; by me"}
    with running(command, r"is at (\S+)\n", tmp_path / "out.txt", env=environment) as url:
        assert (urlsplit(url).path, token_of(url)) == ("/jobs/board/", "chosen; by me")
        assert get(url, f"/jobs/board/?{urlsplit(url).query}").status == 200
        assert get(url, "/jobs/board/metrics", Host="board.invalid").status == 200
        assert get(url, "/jobs/board/ws", Origin="https://board.invalid", **UPGRADE).status == 101


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.7", "localhost.invalid", "127.0.0.1.invalid"])
def test_only_loopback_is_loopback(address):
    assert not is_loopback(address)


def test_a_server_is_closed_until_it_is_known_to_be_on_loopback():
    assert Access().refusal(Visit("localhost:5006")) == NEEDS_TOKEN
    assert Access(loopback=True).refusal(Visit("[::1]:5006")) is None
    assert Access(loopback=True).refusal(Visit("[broken")) is not None


def test_a_dashboard_on_a_taken_port_says_so(log, no_leaks):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ServeError, match=f"port {port}: Address already in use"):
            _ = Dashboard(str(log), port=port).url


def test_dashboards_find_free_ports_and_die_with_their_owner(log, no_leaks):
    script = (
        "import sys; from elasticboard.server.process import Dashboard\n"
        "both = [Dashboard(sys.argv[1], job='job-1') for _ in 'ab']\n"
        "print(*(board.url for board in both), flush=True); input()"
    )
    command = [sys.executable, "-c", script, str(log)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        urls = owner.stdout.readline().split()
        assert len({urlsplit(url).port for url in urls}) == 2
        assert all(url.endswith("&job=job-1") and get(url, "/metrics").status == 200 for url in urls)
        owner.send_signal(signal.SIGKILL)
    wait_for(lambda: not no_leaks(), "the servers to end")


def test_the_names_that_the_server_borrows_are_still_there():
    import bokeh.server.urls
    from bokeh.server.tornado import BokehTornado
    from panel import Spacer
    from panel.io.server import Server
    from pyviz_comms import Comm

    from elasticboard.server import compat

    made_with = Server.__base__.__init__.__code__.co_names
    assert {"bind_sockets", "BokehTornado"} <= set(made_with)
    assert "toplevel_patterns" in BokehTornado.__init__.__code__.co_names
    assert compat.scheme(BokehTornado({}, absolute_url="https://localhost/")) == "https"
    spacer = Spacer()
    assert not compat.is_shown(spacer)
    spacer.get_root()
    assert compat.is_shown(spacer)
    assert (spacer._comms, Comm(on_open=print)._on_open) == ({}, print)
    assert set(compat.PAGE_HANDLERS) <= {
        route[1] for route in bokeh.server.urls.toplevel_patterns + bokeh.server.urls.per_app_patterns
    }
