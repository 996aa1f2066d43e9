"""The site in headless Chromium, which can reach nothing but the test's own server."""

import contextlib
import functools
import json
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.site.projects import Project, warpmark

MARKUP = "<img/class=planted/src=x>\"&amp;'"
CASE = f"{MARKUP} größe (1+1)=2%#"
DEVICE, ERROR = "ops.Passes.track_device_time", "ops.Accuracy.track_error"


def program(*names):
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    return (pytest.fail if os.environ.get("WARPMARK_REQUIRE_BROWSER") else pytest.skip)(f"needs {names[0]}")


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "google-chrome")
    with sync_playwright() as playwright:
        no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[no_network])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """With markup wherever a user's text can go. One case gets slower, and another fails."""
    config = {"project": MARKUP, "peers_dir": "peers"}
    project = Project(tmp_path_factory.mktemp("project"), [f"{MARKUP} {i}" for i in range(9)], MARKUP, **config)
    project.git("update-ref", f"refs/tags/{MARKUP}", project.commits[2])
    odd = {"pretty_name": MARKUP, "unit": MARKUP, "param_names": [MARKUP]}
    project.record(project.commits[0], {"odd.track_thing": {(MARKUP,): 1.0}}, **odd)
    for index, commit in enumerate(project.commits[1:]):
        times = {"win": 10e-6, CASE: 20e-6 if index < 4 else 40e-6, "broken": 5e-6 if index < 7 else None}
        device = {(case, "forward"): time for case, time in times.items()}
        project.record(commit, {DEVICE: device, ERROR: {("win", "grad_x"): 2e-3}}, code=MARKUP)
    project.write_report(project.commits[-1], "ops", "win", 10, {MARKUP: 25})
    project.write_table(f"ops.{json.dumps(CASE)}.forward = {{ peer = 'theirs', device_us = 30 }}")
    return project


def build(project, folder, *options):
    with contextlib.chdir(project.root):
        result = warpmark("site", "--output-dir", folder, *options)
    assert result.exit_code == 0, result.stderr
    return project.root / folder


@pytest.fixture(scope="module")
def overview_file(project):
    return (build(project, "online") / "index.html").as_uri()


@pytest.fixture(scope="module")
def offline_url(project):
    program("npm")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=build(project, "offline", "--offline").parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/offline/"
        server.shutdown()


@pytest.fixture
def page(browser):
    """No script may throw, and no request may fail."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("requestfailed", lambda request: "ABORTED" in request.failure or faults.append(request.url))
    page.on("response", lambda response: response.status < 400 or faults.append(response.url))
    yield page
    page.close()
    assert faults == []


def assert_stays_text(page, selector):
    expect(page.locator(selector).filter(has_text=MARKUP[:18]).first).to_be_visible()
    assert page.locator("img[class^=planted]").count() == 0


def test_the_overview_is_one_file_and_shows_wins_losses_and_failures(page, overview_file):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(overview_file)
    assert requests == [overview_file]
    summary = page.locator("article").inner_text()
    for text in ("0.75–2.50×†", "1 faster", "1 slower", "1 failed", "worst gradient error\n2.0e-03"):
        assert text in summary
    win, loss, broken = page.locator("tbody tr").all_inner_texts()
    assert "2.50×\n" in win
    assert all(text in loss for text in (CASE, "40.0 µs", "+100%", "0.75×†"))
    assert "failed" in broken
    assert "µs" not in broken
    for selector in ("h1", "h2", "q", ".speedup"):
        assert_stays_text(page, selector)


@pytest.mark.parametrize("width", [320, 800, 1160])
def test_the_overview_fits_the_screen(page, overview_file, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(overview_file)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_time_leads_to_its_own_graph_and_back(page, offline_url):
    page.goto(offline_url)
    page.get_by_text("40.0 µs").click()
    expect(page.locator("#main-graph .legendLabel")).to_have_count(1)
    drawn = page.evaluate("$('#main-graph').data('plot').getData().map(line => line.data.map(point => point[1]))")
    assert drawn == [[20e-6] * 4 + [40e-6] * 4]
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("article")).to_be_visible()


def test_names_stay_text_in_asvs_graph(page, offline_url):
    page.goto(f"{offline_url}asv/#{DEVICE}")
    assert_stays_text(page, ".legendLabel")
    assert_stays_text(page, "#main-graph > div:not(.legend)")  # the tag
    page.locator("#graphdisplay-state-params .btn").first.hover()
    assert_stays_text(page, ".tooltip")

    page.goto(f"{offline_url}asv/#odd.track_thing")
    assert_stays_text(page, ".panel-heading")
    point = "$('#main-graph').trigger('plothover', [{}, {datapoint: [0, 1], pageX: 500, pageY: 300}]).length"
    page.evaluate(point)
    assert_stays_text(page, ".tooltip:has-text('@')")
    page.locator(".nav-header", has_text="odd").click()
    page.locator(".tree a", has_text=MARKUP).hover()
    assert_stays_text(page, ".tree a")


def test_names_stay_text_in_asvs_grid_and_lists(page, offline_url):
    page.goto(f"{offline_url}asv/")
    assert_stays_text(page, ".benchmark-text")
    page.locator(f"[id='summarygrid-{DEVICE}'] canvas").last.hover()
    assert_stays_text(page, ".tooltip")

    page.get_by_role("link", name="Benchmark list").click()
    assert_stays_text(page, "#summarylist-body td")
    page.locator("#summarylist-navigation .btn").first.hover()
    assert_stays_text(page, ".tooltip")

    page.get_by_role("link", name="Regressions").click()
    assert_stays_text(page, "#regressions-body td")
