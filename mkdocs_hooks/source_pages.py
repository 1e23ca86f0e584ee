"""A MkDocs hook that gives each Python file that the manual links to a page on the site.

Those links point out of docs/, so that they also work in plain Markdown.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"(?<=\]\()[\w./]+\.py(?=\))")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page in files.documentation_pages():
        for link in set(LINK.findall(page.content_string)):
            folder = Path(page.src_uri).parent
            source = (ROOT / "docs" / folder / link).resolve()
            name = source.relative_to(ROOT)
            uri, text = f"source/{name}.md", f"# {name}\n\n````python\n{source.read_text()}````\n"
            if not files.get_file_from_path(uri):
                hidden = InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, uri, content=text, inclusion=hidden))
            new_link = os.path.relpath(uri, folder)
            page.content_string = page.content_string.replace(f"]({link})", f"]({new_link})")
    return files
