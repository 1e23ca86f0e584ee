"""The results folder. Everything is written as it is found, so a killed run loses nothing."""

import time
import zipfile
from pathlib import Path


class Results:
    """Adds to summary.txt, output.log and files.zip, which successive commands share."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._summary: list[str] = []
        self._append("summary.txt", f"=== {time.strftime('%Y-%m-%d %H:%M:%S')}\n")

    def log(self, text: str) -> None:
        print(text, end="", flush=True)
        self._append("output.log", text)

    def announce(self, line: str) -> None:
        self.log(f"{line}\n")

    def summarise(self, line: str) -> None:
        self.announce(line)
        self._append("summary.txt", f"{line}\n")
        self._summary.append(line)

    def keep_files(self, part: str, source: Path) -> None:
        inside = Path(f"{part}-{time.strftime('%Y%m%d-%H%M%S')}")
        with zipfile.ZipFile(self._folder / "files.zip", "a", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(source.rglob("*")):
                archive.write(path, inside / path.relative_to(source))

    def print_summary(self) -> None:
        """Repeats the summary in one piece, for whoever sees only the end of the output."""
        print("\n=== Summary", *self._summary, sep="\n")
        print(f"Each traceback is in {self._folder / 'output.log'}.", flush=True)

    def _append(self, name: str, text: str) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write(text)
