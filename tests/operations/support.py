import time
from contextlib import contextmanager

import httpx
from playwright.sync_api import sync_playwright

from tests.support.browser import QUIET_FLAGS, find_chromium

PASSWORD = "dummy-password"


def eventually(condition, seconds=180, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.3)
    return found


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.RequestError:
        return False


def ended(client, run_id):
    eventually(lambda: client.read_flow_run(run_id).state.is_final(), 300, lambda: client.read_flow_run(run_id).state)
    return client.read_flow_run(run_id)


@contextmanager
def browser_page(width=1400):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET_FLAGS)
        page = browser.new_page(viewport={"width": width, "height": 1400})
        page.set_default_timeout(60_000)
        try:
            yield page
        finally:
            browser.close()


@contextmanager
def prefect_ui(cluster):
    with browser_page() as page:
        page.goto(cluster.address)
        page.locator("input[type=password]").fill(f"admin:{PASSWORD}")
        page.get_by_role("button", name="Login").click()
        page.get_by_role("button", name="Logout").wait_for()
        yield page
