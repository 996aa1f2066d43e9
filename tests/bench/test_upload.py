"""`warpmark upload`, against real servers on this host."""

import contextlib
import hashlib
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from warpmark_bench import report, upload
from warpmark_bench.cli import app

TOKEN = "s3cret/Token+1="


class Handler(BaseHTTPRequestHandler):
    """Gives the server's answers in turn, and then repeats the last. Each quotes the token wherever it can."""

    def do_POST(self):
        requests, answers = self.server.requests, self.server.answers
        requests.append((self.path, self.headers, self.rfile.read(int(self.headers.get("Content-Length", 0)))))
        answer = answers[min(len(requests), len(answers)) - 1]
        if callable(answer):
            with contextlib.suppress(ConnectionError):
                answer(self)
            return
        status, headers = answer if isinstance(answer, tuple) else (answer, {})
        self.send_response(status, TOKEN)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(TOKEN.encode())

    do_GET = do_CONNECT = do_POST

    def log_message(self, *arguments):
        pass


def hang_up(handler):
    pass


def babble(handler):
    handler.wfile.write(f"{TOKEN}\r\n".encode())


def trickle(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
    while not handler.server.stopped.wait(0.02):
        handler.wfile.write(b"x")


@pytest.fixture
def serve():
    servers = []

    def start(*answers, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.answers, server.requests, server.stopped = answers, [], threading.Event()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.stopped.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def saved(tmp_path):
    report.save(report.new_report("compact", None) | {"cases": [{"case": "größe"}]}, tmp_path)
    return tmp_path / report.FILE_NAME


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr(upload, "sleep", pauses.append)
    return pauses


@pytest.fixture
def post(saved, pauses):
    """Whatever happens, the token is not printed and the report is not changed."""

    def run(url, *options, **variables):
        before = saved.read_bytes()
        environment = {upload.TOKEN_VARIABLE: TOKEN, "https_proxy": "", **variables}
        arguments = ["upload", str(saved), "--url", url, *options]
        result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
        assert "s3cret" not in result.output
        assert saved.read_bytes() == before
        return result

    return run


def test_the_request_is_as_documented(serve, post, saved):
    server = serve(201)
    result = post(f"{server.url}/runs?project=a", WARPMARK_TOKEN=f"{TOKEN}\r\n")
    assert (result.exit_code, result.stdout) == (0, f"Uploaded {saved}: the server answered 201.\n")
    [(path, headers, body)] = server.requests
    assert (path, body) == ("/runs?project=a", saved.read_bytes())
    assert headers["Authorization"] == f"Bearer {TOKEN}"
    assert headers["Content-Type"] == "application/json"
    assert headers["Idempotency-Key"] == hashlib.sha256(body).hexdigest()


def test_failures_that_may_pass_are_retried_with_the_same_request(serve, post, pauses):
    server = serve(503, hang_up, babble, 200)
    assert post(server.url).exit_code == 0
    assert pauses == [1, 2, 4]
    assert len({(str(headers), body) for _, headers, body in server.requests}) == 1


def test_retries_and_pauses_are_bounded(serve, post, pauses):
    server = serve((429, {"Retry-After": "7"}), (429, {"Retry-After": "86400"}), (500, {"Retry-After": "soon"}))
    result = post(server.url)
    assert (result.exit_code, len(server.requests), pauses) == (1, 4, [7, 30, 4])
    assert "500 Internal Server Error" in result.stderr


@pytest.mark.parametrize("status", [400, 401, 404, 413])
def test_a_refusal_is_not_retried(serve, post, status):
    server = serve(status)
    result = post(server.url)
    assert (result.exit_code, len(server.requests)) == (1, 1)
    assert f"answered {status}" in result.stderr


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_no_redirect_is_followed(serve, post, status):
    other = serve(200)
    result = post(serve((status, {"Location": f"{other.url}/{TOKEN}"})).url)
    assert (result.exit_code, other.requests) == (1, [])
    assert "give the final URL" in result.stderr


def test_the_timeout_covers_an_answer_that_never_ends(serve, post):
    result = post(serve(trickle).url, "--timeout", "0.2", "--retries", "0")
    assert result.exit_code == 1
    assert "no answer within 0.2 s" in result.stderr


def test_a_server_that_is_down_is_retried(post, pauses):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = post(f"http://127.0.0.1:{unheard.getsockname()[1]}", "--retries", "2")
    assert (result.exit_code, pauses) == (1, [1, 2])
    assert "Connection refused" in result.stderr


def test_https_needs_a_trusted_certificate(serve, post, pauses, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -addext"
    subprocess.run(
        ["openssl", *options.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate], check=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = serve(200, tls=tls)
    assert "certificate verify failed" in post(server.url).stderr
    assert (server.requests, pauses) == ([], [])
    assert post(server.url, SSL_CERT_FILE=str(certificate)).exit_code == 0


def test_a_proxy_never_sees_the_token_even_on_a_retry(serve, post):
    tunnelled = []

    def listen_in(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        tunnelled.append(handler.rfile.read1())

    proxy = serve(403, listen_in)
    result = post(serve(200).url.replace("http", "https"), https_proxy=proxy.url, no_proxy="")
    assert result.exit_code == 1
    assert [data[:2] for data in tunnelled] == [b"\x16\x03"] * 3  # the start of a TLS handshake
    assert not any("Authorization" in headers for _, headers, _ in proxy.requests)


def test_plain_http_goes_through_no_proxy(serve, post):
    server, proxy = serve(200), serve(200)
    assert post(server.url, http_proxy=proxy.url, no_proxy="").exit_code == 0
    assert (len(server.requests), proxy.requests) == (1, [])


@pytest.mark.parametrize("token", [None, " ", f"Bearer {TOKEN}", f"{TOKEN}\nOther: 1", f"{TOKEN}é"])
def test_an_unfit_token_is_not_sent(serve, post, token):
    server = serve(200)
    result = post(server.url, WARPMARK_TOKEN=token)
    assert (result.exit_code, server.requests) == (2, [])
    assert upload.TOKEN_VARIABLE in result.stderr


@pytest.mark.parametrize(
    "text", ['{"format_version": 1, "cas', "[]", '{"password": 1}', '{"format_version": 2, "cases": []}']
)
def test_a_file_that_is_no_report_is_not_sent(serve, post, saved, text):
    saved.write_text(text)
    server = serve(200)
    result = post(server.url)
    assert (result.exit_code, server.requests) == (2, [])
    assert str(saved) in result.stderr


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("board.invalid/runs", "must be like"),
        ("ftp://board.invalid", "must be like"),
        ("https://board..invalid", "must be like"),
        ("https://board.invalid:s3cret", "must be like"),
        ("https://board.invalid/my runs", "must be like"),
        ("https://me:s3cret@board.invalid", "user or password"),
        ("http://board.invalid", "unencrypted"),
    ],
)
def test_no_request_is_made_for_an_unfit_url(saved, url, message):
    with pytest.raises(ValueError, match=message) as error:
        upload.new_request(saved, url, TOKEN, allow_http=False)
    assert "s3cret" not in str(error.value)


def test_plain_http_to_another_host_can_be_allowed(saved):
    assert upload.new_request(saved, "http://board.invalid", TOKEN, allow_http=True).host == "board.invalid"
