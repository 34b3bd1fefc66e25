"""Consistency of the manual with the package. CI also builds the site in strict mode."""

import re
import shlex
import tomllib
from itertools import takewhile
from pathlib import Path

import pytest

import pdfnet_jax
from pdfnet_jax.cli import main

ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = ROOT / "docs"
PAGE_PATHS = sorted(DOCS_DIRECTORY.rglob("*.md"))
PAGE_NAMES = {path.relative_to(DOCS_DIRECTORY).as_posix() for path in PAGE_PATHS}
MARKDOWN_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGE_PATHS]
CODE_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)


def read_text(path):
    return path.read_text("utf-8")


def read_prose(path):
    return CODE_BLOCK.sub("", read_text(path))


def list_link_targets(path):
    matches = re.findall(r'\]\(([^)]+)\)|src="([^"]+)"', read_prose(path))
    return [link or source for link, source in matches if "://" not in link + source]


def list_anchors(path):
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(path))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def is_valid_link(page_path, target):
    relative_path, _, anchor = target.partition("#")
    path = page_path.parent / relative_path if relative_path else page_path
    return path.is_file() and (not anchor or anchor in list_anchors(path))


def collect_documented_flags():
    """Return the flags that the shell examples pass to each `pdfnet` subcommand."""
    flags_by_command = {}
    for path in MARKDOWN_PATHS:
        for language, code in CODE_BLOCK.findall(read_text(path)):
            if language != "sh":
                continue
            script = code.replace("\\\n", "").replace("python -m pdfnet_jax.train", "pdfnet train")
            for line in re.findall(r"\bpdfnet (.+)", script):
                arguments = shlex.split(line, comments=True)
                command = tuple(takewhile(re.compile("[a-z][a-z-]*").fullmatch, arguments))
                command = command[: 2 if command[0] == "lowrank" else 1]
                flags = {word.partition("=")[0] for word in arguments if word.startswith("--")}
                flags_by_command.setdefault(command, set()).update(flags)
    return flags_by_command


@pytest.mark.parametrize(
    "term",
    [
        *("BCE", "AdamW", "LoRA", "TTA", "encoder", "decoder", "E-measure", "mixed precision"),
        *("gradient accumulation", "sliding window", "NMS", "false positive"),
    ],
)
def test_manual_contains_standard_term(term):
    topic_paths = [path for path in PAGE_PATHS if path.name != "index.md"]
    assert any(re.search(rf"\b{term}\b", read_prose(path)) for path in topic_paths)


def test_relative_links_resolve():
    broken_links = [
        (path.name, target)
        for path in MARKDOWN_PATHS
        for target in list_link_targets(path)
        if not is_valid_link(path, target)
    ]
    assert broken_links == []


def test_navigation_lists_every_page():
    navigation = tomllib.loads(read_text(ROOT / "zensical.toml"))["project"]["nav"]
    assert set(re.findall(r"[\w/-]+\.md", str(navigation))) == PAGE_NAMES


def test_index_links_to_every_page():
    assert PAGE_NAMES - set(list_link_targets(DOCS_DIRECTORY / "index.md")) == {"index.md"}


def test_api_reference_covers_public_names():
    documented_names = re.findall(r"(?m)^::: (\S+)", read_text(DOCS_DIRECTORY / "reference/api.md"))
    expected_names = [*pdfnet_jax.__all__, "lowrank.robust_pca", "lowrank.fuse_automata"]
    assert {f"pdfnet_jax.{name}" for name in expected_names} <= set(documented_names)


@pytest.mark.parametrize("pattern", ["configs/**/*.toml", "pdfnet_jax/**/*.py", "benchmarks/*.py"])
def test_comments_name_existing_pages(pattern):
    missing_pages = [
        (path.name, name)
        for path in ROOT.glob(pattern)
        for name in re.findall(r"\bdocs/([\w/-]+\.md)", read_text(path))
        if name not in PAGE_NAMES
    ]
    assert missing_pages == []


@pytest.mark.parametrize("page_name", ["methods/pdfnet.md", "methods/lowrank.md"])
def test_method_table_names_existing_definitions(page_name):
    _, section = read_text(DOCS_DIRECTORY / page_name).split("## From the paper to the code")
    cells = re.findall(r"(?m)^\|[^|]*\|([^|]*)\|", section.partition("\n## ")[0])
    documented_names = set(re.findall(r"`(\w+)`", " ".join(cells)))
    source = "\n".join(map(read_text, ROOT.glob("pdfnet_jax/**/*.py")))
    assert documented_names
    assert documented_names - set(re.findall(r"(?m)^(?:def|class) (\w+)", source)) == set()


@pytest.mark.parametrize(
    ("command", "flags"),
    [pytest.param(*item, id="-".join(item[0])) for item in collect_documented_flags().items()],
)
def test_shell_examples_use_existing_flags(command, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert flags - set(re.findall(r"--[\w-]+", capsys.readouterr().out)) == set()


def test_readme_image_is_under_150_kb():
    assert (DOCS_DIRECTORY / "assets/demo.jpg").stat().st_size < 150_000
