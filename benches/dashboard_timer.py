"""Starts a dashboard, and prints the seconds that Chromium takes from going to one view until it has drawn it."""

import json
import os
import shutil
import subprocess
import sys
from urllib.parse import urlencode

from playwright.sync_api import sync_playwright

# The page takes the time itself, from the start of its navigation. Playwright's own waits look only twice a second.
WATCH_FOR_PAINT = """
window.opened = new Promise((resolve) => {
    const afterPaint = () => requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
    const observer = new MutationObserver(() => document.body.ariaBusy === "false" && afterPaint());
    observer.observe(document, { subtree: true, attributeFilter: ["aria-busy"] });
});
"""


def time_opening(link: str) -> float:
    with sync_playwright() as playwright:
        chromium = shutil.which(os.environ.get("TIDEPOOL_BROWSER", "chromium"))
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1440, "height": 900})
        page.add_init_script(WATCH_FOR_PAINT)
        page.goto(link)
        seconds = float(page.evaluate("window.opened")) / 1000
        if page.is_visible("#error"):
            raise SystemExit(f"bench: the page says: {page.inner_text('#error')}")
        return seconds


def main() -> None:
    binary, folder, address = sys.argv[1:]
    # A new server has read nothing yet.
    with subprocess.Popen([binary, "dashboard", folder, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            print(time_opening(f"{server.stdout.readline().split()[-1]}#{urlencode(json.loads(address))}"))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
