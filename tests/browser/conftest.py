"""A browser, a dashboard, and the runs that it shows. `./x browser` runs these tests."""

import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright
from view import View

from runs import ENGINE, start_training, train

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(os.environ.get("TIDEPOOL_BROWSER", "chromium")))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run of three steps, in which the optimizer's state moves."""
    return train(tmp_path_factory.mktemp("trained") / "run", "steps=3")


@pytest.fixture
def runs(tmp_path, trained):
    """The folder that the dashboard shows. It has a copy of the trained run, as `1`."""
    shutil.copytree(trained, tmp_path / "runs/1")
    return tmp_path / "runs"


@pytest.fixture
def live(runs):
    """The process of a run that goes on until the test ends, as `runs/live`."""
    with start_training(runs / "live") as process:
        yield process
        process.kill()


@pytest.fixture
def view(browser, runs):
    command = [ENGINE, "dashboard", "--port", "0"]
    with subprocess.Popen(command, cwd=runs.parent, stdout=subprocess.PIPE, text=True) as server:
        context = browser.new_context(viewport={"width": 1280, "height": 720})
        try:
            opened = View(context.new_page(), server)
            yield opened
        finally:
            context.close()
            server.kill()
    assert opened.script_errors == []
