"""A real browser that opens local files, and can reach no network."""

from contextlib import contextmanager

from selenium.webdriver import Chrome, ChromeOptions, ChromeService

from tests.services.server import program

_FLAGS = (
    "--headless",
    "--no-sandbox",  # The whole check runs as root.
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
)
# For each visible piece of text: what it says, the box of each of its lines, and the box that it must stay in.
_TEXTS = """
const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
const edges = box => [box.left, box.top, box.right, box.bottom];
while (walker.nextNode()) {
  const node = walker.currentNode, parent = node.parentElement, range = new Range();
  if (!node.data.trim() || parent.closest("style, title") || !parent.checkVisibility()) continue;
  range.selectNode(node);
  const lines = [...range.getClientRects()].filter(box => box.width).map(edges);
  const home = parent.closest(".ruler, .levels") ? document.documentElement : parent.closest("td, th, body");
  found.push([node.data, lines, edges(home.getBoundingClientRect()), parseFloat(getComputedStyle(parent).fontSize)]);
}
return found;
"""


class Browser:
    def __init__(self, driver):
        self._driver = driver
        self.evaluate = driver.execute_script

    @classmethod
    @contextmanager
    def started(cls):
        options = ChromeOptions()
        options.binary_location = program("chromium", "chromium")
        for flag in _FLAGS:
            options.add_argument(flag)
        # Given the driver's path, Selenium downloads nothing.
        with Chrome(options, ChromeService(program("chromedriver", "chromium-driver"))) as driver:
            yield cls(driver)

    def open(self, path, width, height=800):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self._driver.get(path.as_uri())

    def each(self, selector, expression="element.innerText"):
        """Return the value of a JavaScript expression for each element that matches."""
        return self.evaluate(
            f"return [...document.querySelectorAll(arguments[0])].map(element => {expression})", selector
        )

    def layout_faults(self):
        """List the text that is too small, leaves its cell or the screen, or lies on other text."""
        self.each("details", "element.open = true")
        width, wanted = self.evaluate("return [innerWidth, document.documentElement.scrollWidth]")
        faults, placed = [f"the page is {wanted} pixels wide"] * (wanted > width), []
        for text, lines, (least, _, most, _), size in self.evaluate(_TEXTS):
            faults += [f"too small: {text}"] * (size < 12)
            for left, top, right, bottom in lines:
                faults += [f"cut off: {text}"] * (left < max(least, 0) - 1 or right > min(most, width) + 1)
                placed.append((top, bottom, left, right, text))
        placed.sort()
        for at, (_, bottom, left, right, text) in enumerate(placed):
            for other_top, _, other_left, other_right, other in placed[at + 1 : at + 40]:
                if other_top < bottom - 5 and min(right, other_right) - max(left, other_left) > 1:
                    faults.append(f"overlap: {text} and {other}")
        return faults
