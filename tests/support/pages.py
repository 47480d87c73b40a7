"""What a reader sees of a report, or of Markdown once it is rendered."""

from html.parser import HTMLParser
from pathlib import Path

from markdown_it import MarkdownIt

# What would be taken for something else by a terminal, rich, Markdown or a browser.
HOSTILE = (
    "\x1b[2J\x9b31m\r\n# h ``` | [bold red]x[/] **b** _i_ ~~s~~ [l](http://e.test) ![p](p.png) "
    "</td><script>alert(1)</script> &amp; \\| \u202e"
)
SHOWN = HOSTILE.translate({c: ascii(chr(c))[1:-1] for c in (0x1B, 0x9B, 0x0D, 0x0A, 0x202E)})


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.pieces = [], set(), []
        self.feed(html)

    @property
    def text(self):
        return " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.pieces.append(data)


def report(file):
    return Page(Path(file).read_text())


def markdown(text):
    return Page(MarkdownIt().enable(["table", "strikethrough"]).render(text))
