"""A run that is started in Prefect's UI, found in MLflow's, and pulled by a consumer from SeaweedFS."""

import re
import shutil

from playwright.sync_api import expect, sync_playwright

from hoplite_core.workspace.layout import Workspace
from tests.support.commands import run_hoplite, wait_until
from tests.support.cycles import write_settings
from tests.support.network import require_root_and_programs
from tests.support.seaweed import run_seaweed
from tests.support.servers import run_up_command

CHROMIUM_OPTIONS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def log_in_to_prefect(page, prefect_url, login):
    page.goto(f"{prefect_url}/login")
    page.locator("input[type=password]").fill(login)
    page.keyboard.press("Enter")
    page.wait_for_url(lambda url: "/login" not in url)


def submit_custom_run(page, prefect_url, screenshot_directory):
    page.goto(f"{prefect_url}/deployments")
    page.get_by_role("row").filter(has_text="hoplite-cycle").get_by_role("link", name="nightly").click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    form = page.get_by_role("tabpanel", name="Form")
    form.get_by_role("button", name=re.compile("Select|hoplites")).first.click()
    page.get_by_role("option", name="bars").click()
    page.keyboard.press("Escape")
    page.get_by_role("textbox", name="budget").fill("3s")
    page.get_by_role("switch", name="from_scratch").click()
    page.screenshot(path=screenshot_directory / "form.png")
    page.get_by_role("button", name="Submit").click()


def check_run_pages(page, prefect_url, screenshot_directory):
    """Open the run's log, tasks and table in Prefect, and follow the link to its report in MLflow."""
    page.goto(f"{prefect_url}/runs")
    page.get_by_role("link", name=re.compile(r"^[0-9]+T[0-9]+Z$")).first.click()
    expect(page.get_by_role("log").get_by_text("bars: 84 training images")).to_be_visible()
    expect(page.get_by_text("Completed", exact=True)).to_be_visible()
    page.screenshot(path=screenshot_directory / "run.png")
    page.get_by_role("tab", name="Task Runs").click()
    expect(page.get_by_role("link", name="bars: train")).to_be_visible()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="hoplites").first.click()
    expect(page.get_by_role("row", name=re.compile("bars published release 1"))).to_be_visible()
    page.screenshot(path=screenshot_directory / "table.png")

    page.go_back()
    page.get_by_role("link", name="reports").first.click()
    page.goto(page.get_by_role("link", name="bars: published release 1").get_attribute("href"))
    expect(page.frame_locator("iframe").get_by_role("heading", name="bars, release 1")).to_be_visible()
    page.screenshot(path=screenshot_directory / "report.png")


def test_run_started_in_prefect_ui_reaches_mlflow_and_consumer(host, tmp_path):
    require_root_and_programs("chromium", "weed")
    workspace = Workspace.from_path(tmp_path / "provider")
    requested_urls = []
    expect.set_options(timeout=180_000)
    with run_seaweed(tmp_path / "seaweed") as s3, sync_playwright() as playwright:
        write_settings(workspace, {"bucket": {"url": s3.create_bucket().url}}, bars={"steps": None}, other={})
        with run_up_command(workspace, **s3.environment) as services:
            prefect_url = services.startup["prefect"]
            mlflow_url = services.startup["mlflow"]
            username, _, password = services.login.partition(":")
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_OPTIONS)
            page = browser.new_page(http_credentials={"username": username, "password": password, "origin": mlflow_url})
            page.set_default_timeout(60_000)
            page.on("request", lambda request: requested_urls.append(request.url))

            log_in_to_prefect(page, prefect_url, services.login)
            submit_custom_run(page, prefect_url, tmp_path)
            wait_until(lambda: workspace.list_run_directories("bars"))
            check_run_pages(page, prefect_url, tmp_path)
            page.goto(f"{mlflow_url}/#/models/bars")
            expect(page.get_by_role("row", name=re.compile("Version 1 .* champion First release"))).to_be_visible()
            page.screenshot(path=tmp_path / "mlflow.png")

        def run_command(*arguments):
            variables = {"HOPLITE_WORKSPACE": str(workspace.root), "HOPLITE_HOME": str(tmp_path / "consumer")}
            return run_hoplite(*arguments, "--json", **s3.environment, **variables).json

        run_command("grant", "consumer", run_command("keygen")["public_key"], "bars", "--out", tmp_path / "invitation")
        run_command("subscribe", tmp_path / "invitation")
        assert [(status["name"], status["installed"]) for status in run_command("pull")["hoplites"]] == [("bars", 1)]
    assert workspace.list_run_directories("other") == []
    assert [url for url in requested_urls if url.startswith("http") and not url.startswith("http://127.0.0.1:")] == []
