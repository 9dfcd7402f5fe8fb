"""The documentation pages and their fenced blocks."""

import dataclasses
import re

from .paths import ROOT

PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


@dataclasses.dataclass
class Block:
    section: str  # as in a link: "command.md#worker"
    language: str
    text: str

    @property
    def is_exempt(self):
        """Output and diagrams are not executable, and ./dev would run the tests recursively."""
        is_dev = all(line.startswith(("./dev ", ".ci/run")) for line in self.text.splitlines())
        return self.language in ("text", "json") or (self.language == "sh" and is_dev)

    @property
    def is_job(self):
        return self.language == "yaml" and get_file_name(self.text) in (None, "job.yaml")

    @property
    def is_broker_file(self):
        return get_file_name(self.text) == "broker.yaml"


def get_file_name(text):
    """Returns the file name in a first-line comment such as `# train.py`, or None."""
    match = re.match(r"# ([\w-]+\.\w+)\n", text)
    return match and match[1]


def save_blocks(directory, *texts):
    for text in texts:
        (directory / get_file_name(text)).write_text(text)


def get_anchors(text):
    """Returns the anchors that GitHub generates for the headings in `text`."""
    headings = HEADING.findall(FENCED_BLOCK.sub("", text))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def _read_blocks():
    for name, path in PAGES.items():
        text = path.read_text()
        for match in FENCED_BLOCK.finditer(text):
            yield Block(f"{name}#{get_anchors(text[: match.start()])[-1]}", *match.groups())


BLOCKS = [block for block in _read_blocks() if not block.is_exempt]


def get_blocks(section):
    """Returns the blocks of `section`. Unpack all of them, so that a new block fails the test."""
    return [block.text for block in BLOCKS if block.section == section]
