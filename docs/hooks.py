"""What lets pages that read well in the repository also build as a site."""

import posixpath
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "CHANGELOG.md": "CHANGELOG.md",
}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def target(page: str, link: str) -> str:
    """Where a link leads, from the repository's root."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def in_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return PAGES.get(path, f"source/{path}.md")


def on_files(files: Files, config: Any) -> Files:
    """Adds the pages of the repository's root, and a page for each file that is linked to."""
    pages = [*PAGES, *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    linked = {target(page, x) for page in pages for x in LINK.findall((ROOT / page).read_text())}
    for path in {*PAGES, *(x for x in linked if not x.startswith("docs/"))}:
        text = (ROOT / path).read_text()
        if path not in PAGES:
            text = f"# {path}\n\n````{Path(path).suffix[1:]}\n{text}````\n"
        files.append(File.generated(config, in_site(path), content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    here = page.file.src_uri
    if here.startswith("source/"):
        return markdown
    origin = next((path for path in PAGES if PAGES[path] == here), f"docs/{here}")

    def moved(link: re.Match) -> str:
        return posixpath.relpath(in_site(target(origin, link[0])), posixpath.dirname(here) or ".")

    markdown = LINK.sub(moved, markdown)
    return markdown.replace("<!-- settings -->", settings()) if "settings" in here else markdown


def settings() -> str:
    from jaxrl.agents import AGENTS, PPO
    from jaxrl.runs.config.layers import known_settings, summary_line
    from jaxrl.settings import settings_of

    shared = {x: group for x, group in known_settings(PPO).items() if x != "agent"}
    sections = [f"## Every {title}\n\n{table(group)}" for title, group in shared.items()]
    for name, cls in AGENTS.items():
        title = f"## {name}\n\n`jaxrl.agents.{cls.__name__}`. {summary_line(cls)}"
        sections.append(f"{title}\n\n{table(settings_of(cls))}")
    return "\n\n".join(sections)


def table(group: dict[str, Any]) -> str:
    rows = [f"| **{name}** | {each.default!r} | {each.doc} |" for name, each in group.items()]
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])


class Examples(griffe.Extension):
    """Shows the doctest that ends a docstring as code. Markdown would take it for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*", r"```pycon\n\g<0>\n```", obj.docstring.value
            )
