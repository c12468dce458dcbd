"""The board behind a real nginx with TLS, set up by the recipe in the docs, and under JupyterHub."""

import http.client
import importlib.util
import os
import shutil
import ssl
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import trustme
from playwright.sync_api import expect

from benchmarks.nodes import free_port
from elasticboard.api.page import Page
from tests.board.builder import recovered
from tests.board.driving import open_tab, running

RECIPE = Path(__file__).parents[2] / "docs/recipes/nginx.conf"
NGINX = shutil.which("nginx") or shutil.which("nginx", path=Path(sys.executable).parent)


def nginx_command(folder, port, board_port, authority):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "board.pem")
    certificate.private_key_pem.write_to_path(folder / "board.key")
    server = RECIPE.read_text().replace("/etc/ssl", str(folder))
    server = server.replace("listen 443", f"listen 127.0.0.1:{port}").replace(":5006", f":{board_port}")
    scratch = [f"{use}_temp_path {folder};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")]
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr notice; events {{}}\n"
        f"http {{ access_log off; {' '.join(scratch)}\n{server}}}\n"
    )
    return [NGINX, "-e", "stderr", "-c", folder / "nginx.conf"]


def test_the_board_is_live_behind_nginx_with_tls(tmp_path, visit, no_leaks):
    if not NGINX:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is not installed: run `make programs`")
    recovered().write(tmp_path / "log")
    serve = [sys.executable, "-m", "elasticboard", "serve", tmp_path / "log", "--port=0", "--prefix=/board"]
    port, authority = free_port(), trustme.CA()
    with running(serve, r"The board is at (\S+)\n", tmp_path / "board.txt") as url:
        board = urlsplit(url)
        with running(nginx_command(tmp_path, port, board.port, authority), r"(nginx/)", tmp_path / "out.txt"):
            page = visit(f"https://127.0.0.1:{port}{board.path}?{board.query}", ignore_https_errors=True)
            expect(page.locator(".incidents")).to_contain_text("node-0 was lost")
            open_tab(page, "Events")  # the server draws it, so the web socket works both ways
            assert "token" not in page.url
            [cookie] = [item for item in page.context.cookies() if item["name"].startswith("elasticboard")]
            assert cookie["secure"]

            context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
            for query, status in (("", 403), (board.query, 200)):
                connection = http.client.HTTPSConnection("127.0.0.1", port, context=context)
                connection.request("GET", f"{board.path}?{query}", headers={"Host": "board.example.org"})
                assert connection.getresponse().status == status
                connection.close()


@pytest.mark.parametrize("has_proxy", [False, True])
def test_under_jupyterhub_the_frame_says_what_to_install(monkeypatch, has_proxy):
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/me/")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: has_proxy)
    dashboard = SimpleNamespace(url="http://127.0.0.1:5006/?token=t", close=None)
    shown = Page(dashboard, proxy=None, height=100)._repr_html_()
    assert 'src="/user/me/proxy/5006/?token=t"' in shown
    assert ("pip install jupyter-server-proxy" in shown) != has_proxy
