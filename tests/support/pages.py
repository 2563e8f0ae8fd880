"""Parsing of generated HTML pages for assertions."""

from html.parser import HTMLParser

_SEPARATED_TAGS = ("td", "th", "dd", "small")


class ParsedPage(HTMLParser):
    """The tags, attributes, URLs and whitespace-normalized text of a page."""

    def __init__(self, content):
        super().__init__()
        self.tags = set()
        self.attributes = []
        self.urls = []
        self._text_fragments = []
        self.feed(content.decode())
        self.text = " ".join("".join(self._text_fragments).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.append(dict(attributes))
        self.urls += [value for name, value in attributes if name in ("src", "href")]
        if tag in _SEPARATED_TAGS:
            self._text_fragments.append(" ")

    def handle_data(self, data):
        self._text_fragments.append(data)
