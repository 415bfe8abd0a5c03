"""Corpora that release 0.1.0 read in ways that are now refused or changed. Never edit them.

fixtures/release-0.1 holds the fingerprint that it gave each, and a run and shards that it made of "links".
"""

from pathlib import Path

PROSE = "".join(f"Line {number} of a corpus, with {number * 7919 % 1000} in it.\n" for number in range(20))
ROW = '{"text": "A row of JSON Lines, which is long enough to be a sample or two."}\n'
FILES = {
    "links/v2/a.txt": PROSE.encode(),
    "links/z.txt": PROSE[::-1].encode(),
    "part-00000": ROW.encode(),
    "utf16.txt": PROSE.encode("utf-16-le"),
    "mixed/a.jsonl": ROW.encode(),
    "mixed/b.md": PROSE.encode(),
    "mixed/README": b"Read me.",
    "mixed/c.tar.gz": b"An archive",
    "stray/a.txt": PROSE.encode(),
    "stray/tokens.bin": b"h\0i\0",
    "tables/a.txt": PROSE.encode(),
    "tables/sizes.csv": b"file,size\na.txt,3\n",
}
SETTINGS = {
    "links": {"path": "links"},
    "mixture": {"sources": [{"path": "links", "weight": 3}, {"path": "links/z.txt"}]},
    "no suffix": {"path": "part-00000"},
    "UTF-16": {"path": "utf16.txt"},
    "glob of two kinds": {"path": "mixed/[ab]*"},
    "folder with other files": {"path": "mixed"},
    "folder with tokens": {"path": "stray"},
    "folder with a table": {"path": "tables"},
    "held out, of unknown kind": {"path": "mixed/a.jsonl", "validation_path": "mixed/b.md"},
    "overlap": {"path": "links/z.txt", "validation_path": "links/z.txt"},
}


def write_corpora(folder: Path) -> None:
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "links/latest").symlink_to("v2")
