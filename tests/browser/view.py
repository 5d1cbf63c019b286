"""The dashboard in a browser tab, with what the tests do to it."""

from urllib.parse import parse_qsl, urlencode, urlsplit

from playwright.sync_api import expect


class View:
    def __init__(self, page, server):
        self.page = page
        self.server = server
        self.url = server.stdout.readline().split()[-1]
        self.script_errors = []
        page.on("pageerror", lambda error: self.script_errors.append(error.stack))

    def open(self, **address):
        self.open_link(f"{self.url}#{urlencode(address)}")

    def open_link(self, link):
        # Going to another fragment of the same page would not load it afresh.
        self.page.goto("about:blank")
        self.page.goto(link)
        self.settle()

    def settle(self):
        expect(self.page.locator("body")).to_have_attribute("aria-busy", "false")

    def refresh_twice(self):
        """Waits until the page has updated itself twice."""
        for _ in range(2):
            with self.page.expect_response("**/api/snapshot*"):
                pass
            self.settle()

    def address(self):
        return dict(parse_qsl(urlsplit(self.page.evaluate("location.href")).fragment))

    def find(self, selector):
        return self.page.locator(selector)

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def chart(self, key):
        return self.page.get_by_label(key, exact=True).locator(".u-over")

    def point_at(self, chart, share):
        """Moves the mouse to `share` of the chart's width."""
        chart.scroll_into_view_if_needed()
        box = chart.bounding_box()
        self.page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2, steps=3)

    def drag_over(self, chart, start, end):
        self.point_at(chart, start)
        self.page.mouse.down()
        self.point_at(chart, end)
        self.page.mouse.up()

    def tooltip_at(self, chart, share):
        self.point_at(chart, share)
        return self.find("#tooltip").inner_text()
