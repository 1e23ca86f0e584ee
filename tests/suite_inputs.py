"""Finds the files that each long suite depends on, by following what its tests import.

`python tests/suite_inputs.py FOLDER` writes a list for each suite, with a checksum of each file.
CI runs a suite when its list differs from the one with which it last passed.
"""

import collections
import hashlib
import re
import subprocess
import sys
from pathlib import Path

from long_suites import SUITES, TESTS, suite_of

ROOT = TESTS.parent
# They say how everything is built and run. setup.py leads on to the handler's sources.
BUILD = ["Makefile", "MANIFEST.in", "pyproject.toml", "setup.py"]

# The text is searched, rather than parsed, since tests also hold programs in strings.
FROM_IMPORT = re.compile(r"\bfrom (\w+)[\w.]* import\b")
IMPORT = re.compile(r"""(?:^|["';]) *import ([\w., ]+)""", re.MULTILINE)
QUOTED_PATH = re.compile(r"""["']([\w./-]+)["']""")


def project_files(root):
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=root, text=True).split("\0")
    return [Path(name) for name in names if (root / name).is_file()]


def names_in(source):
    """Returns the modules that this code imports, and the files and folders that it quotes."""
    modules = FROM_IMPORT.findall(source)
    for imported in IMPORT.findall(source):
        modules += re.findall(r"(?:^|,) *(\w+)", imported)
    names = {*modules, *(f"{module}.py" for module in modules)}
    for path in QUOTED_PATH.findall(source):
        first, last = path.split("/")[0], path.split("/")[-1]
        # Also the package in a dotted name, as `import_module` and `python -m` take.
        names |= {first, first.split(".")[0], last}
    return names


def name_of(file):
    """Returns the name by which code reaches a file.

    A helper of the tests goes by its own. Any other top-level folder counts as one piece, since
    importing a part of a package runs nearly all of it.
    """
    return file.name if file.parts[0] == TESTS.name else file.parts[0]


def reached_from(starts, root):
    """Returns these files and all that they depend on. Paths are relative to `root`."""
    named = collections.defaultdict(list)
    for file in project_files(root):
        named[name_of(file)].append(file)
    conftests = named.pop("conftest.py", [])

    reached, waiting = set(), list(starts)
    while waiting:
        file = waiting.pop()
        if file in reached:
            continue
        reached.add(file)
        # The list of suites quotes the names of all their tests, and runs none of them.
        if file.suffix != ".py" or file.name == "long_suites.py":
            continue
        for name in names_in((root / file).read_text()):
            waiting += named.pop(name, [])
        waiting += [conftest for conftest in conftests if conftest.parent in file.parents]
    return reached


def inputs_of(suite):
    files = project_files(ROOT)
    starts = [file for file in files if suite_of(ROOT / file) == suite]
    if suite == "rehearsal":
        # It runs on the stand-in, and `gpu_check` finds its tests by their marker.
        from gpu_check.plan import files_with_gpu_tests

        starts += map(Path, files_with_gpu_tests())
        for file in files:
            if suite_of(ROOT / file) == "cuda" and not file.name.startswith("test_"):
                starts.append(file)
    return reached_from([*starts, *map(Path, BUILD)], ROOT)


def write_lists(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for suite in SUITES:
        with (folder / suite).open("w") as listing:
            for file in sorted(inputs_of(suite)):
                print(hashlib.sha256((ROOT / file).read_bytes()).hexdigest(), file, file=listing)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    write_lists(Path(sys.argv[1]))
