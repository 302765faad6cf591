"""Reading the HTML of a view back, as a browser would."""

import base64
from html.parser import HTMLParser


class Markup(HTMLParser):
    """`words` are the pieces of text in order; `elements` are (tag, attributes)."""

    def __init__(self, html):
        super().__init__()
        self.words, self.elements = [], []
        self.feed(html)
        self.text = " ".join(self.words)
        self.tags = {tag for tag, _ in self.elements}

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip():
            self.words.append(data.strip())

    def images(self):
        sources = [attrs["src"] for tag, attrs in self.elements if tag == "img"]
        return [base64.b64decode(source.partition("base64,")[2]) for source in sources]
