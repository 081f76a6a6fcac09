"""Reads a server's /metrics."""

import re
import ssl
import urllib.parse
import urllib.request
from collections.abc import Iterable


def http_get(url: str, cacert: str | None = None) -> str:
    is_local = urllib.parse.urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler({} if is_local else None)]
    if cacert:
        handlers.append(urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cacert)))
    with urllib.request.build_opener(*handlers).open(url, timeout=60) as response:
        return str(response.read().decode())


class Metrics:
    """The series of one or more servers at one moment."""

    def __init__(self, urls: Iterable[str], cacert: str | None = None) -> None:
        self.text = "\n".join(http_get(url, cacert) for url in urls)

    def total(self, name: str, label: str = "") -> float:
        """The sum over the series of a name, or over those with a label such as `kind="slow"`."""
        series = re.findall(rf"^{re.escape(name)}\{{(.*)\}} (\S+)$", self.text, re.MULTILINE)
        return sum(float(value) for labels, value in series if label in labels)
