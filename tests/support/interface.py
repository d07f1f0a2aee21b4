"""List what a reference page documents, a name or a call to a line, so that a release's list can be held.

python -m tests.support.interface > tests/samples/interface/COMMIT.txt
"""

import re
from pathlib import Path

_HEADING = re.compile(r"^#{3,4} `(\S+)`\n\n", re.MULTILINE)
_ATTRIBUTE_TABLE = re.compile(r"^\| Attribute .*?\n\n", re.MULTILINE | re.DOTALL)


def documented(page):
    _, *parts = _HEADING.split(page)
    lines = []
    for path, text in zip(parts[::2], parts[1::2], strict=True):
        signature = re.match(rf"```py\n({re.escape(path)}\(.*?)\n```", text, re.DOTALL)
        lines.append(" ".join(signature[1].split()) if signature else path)
        for table in _ATTRIBUTE_TABLE.findall(text):
            first_cells = " ".join(row.split("|")[1] for row in table.strip().splitlines())
            lines += [f"{path}.{attribute}" for attribute in re.findall(r"`(\w+)`", first_cells)]
    return lines


if __name__ == "__main__":
    print(*documented(Path("docs/reference.md").read_text()), sep="\n")
