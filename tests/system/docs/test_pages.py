"""Every fenced block is tested, every link resolves, and the reference pages are complete."""

import inspect
import re

import pytest

import fedmq as package
import fedmq.flower
from support import ROOT
from support.docs import BLOCKS, FENCED_BLOCK, PAGES, get_anchors

LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")


def find_in_files(pattern, *globs):
    paths = [path for glob in globs for path in ROOT.glob(glob) if path.is_file()]
    matches = {match for path in paths for match in re.findall(pattern, path.read_text())}
    assert matches
    return matches


def find_undocumented(names, *pages):
    """Returns the `names` that occur in no code span or fenced block of `pages`."""
    text = "".join(PAGES[page].read_text() for page in pages)
    spans = re.findall(r"`([^`]+)`", FENCED_BLOCK.sub("", text))
    code = " ".join([*spans, *(block for _, block in FENCED_BLOCK.findall(text))])
    return set(names) - set(re.findall(r"[\w-]+", code))


def get_linked_pages(text):
    return {target for target, _ in LINK.findall(text) if target in PAGES}


def test_every_block_has_test():
    tested_sections = find_in_files(
        r'blocks\("(\S+)"\)', "tests/system/**/*.py", "tests/system/deploy/build-image"
    )
    required_sections = {
        block.section for block in BLOCKS if not (block.is_job or block.is_broker_file)
    }
    assert required_sections - tested_sections == set()


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    path = PAGES[page]
    for target, anchor in LINK.findall(FENCED_BLOCK.sub("", path.read_text())):
        linked = path.parent / (target or page)
        assert linked.exists(), target
        assert not anchor or anchor in get_anchors(linked.read_text()), f"{target}#{anchor}"


def test_readme_links_to_every_page():
    linked = {target for target, _ in LINK.findall(PAGES["README.md"].read_text())}
    assert {str(path.relative_to(ROOT)) for path in PAGES.values()} - linked == {"README.md"}


def test_documents_every_key():
    key = r"\{(?:KEY|TIMEOUT|RULE|SITES)\((?:\w+_t, )?(\w+)"
    assert not find_undocumented(find_in_files(key, "cli/broker_file.c"), "job-file.md")
    job_keys = find_in_files(key, "broker/controllers/settings.c", "broker/rules/rules.c")
    job_keys |= find_in_files(r'(?:\.name = |DECAY\()"(\w+)"', "broker/rules/optimizers/*.c")
    own_keys = find_in_files(r'_KEY\("(\w+)"', "broker/rules/aggregators/*", "broker/*/workflows/*")
    assert {"byzantine", "buffer_size"} <= set(own_keys)
    job_keys |= own_keys
    linked_pages = get_linked_pages(PAGES["job-file.md"].read_text().partition("## broker.yaml")[0])
    assert not find_undocumented(job_keys, "job-file.md", *linked_pages)


def test_documents_every_command_and_option(fedmq):
    rows = re.findall(r"^\| `.*", PAGES["command.md"].read_text(), re.MULTILINE)
    commands = re.findall(r"^  (\S+) +[A-Z]", fedmq("--help").stdout, re.MULTILINE)
    assert commands
    for command in commands:
        row = next((row for row in rows if re.search(f"`{command}[ `]", row)), None)
        assert row, command
        options = re.findall(r"^ +(?:-\w, )?(--[\w-]+)", fedmq(command, "-h").stdout, re.MULTILINE)
        assert not find_undocumented(options, "command.md", *get_linked_pages(row)), command


def test_documents_every_c_function():
    functions = find_in_files(r"FEDMQ_API[^;(#]*\b(fedmq_\w+)\(", "*/include/*.h")
    assert not find_undocumented(functions, "c-api.md")


def test_documents_every_python_name():
    names = set(package.__all__)
    for cls in filter(inspect.isclass, (getattr(package, name) for name in package.__all__)):
        bases = [base for base in cls.__mro__ if base.__module__.startswith("fedmq")]
        names |= {name for base in bases for name in [*vars(base), *inspect.get_annotations(base)]}
    public = {name for name in names if not name.startswith("_")}
    assert not find_undocumented(public, "python.md", "collectives.md")
    assert not find_undocumented(package.flower.__all__, "migrating.md")
