"""CI skips a long suite whose inputs have not changed, so none of its inputs may be missed."""

import subprocess
from pathlib import Path

from long_suites import SUITES, TESTS
from suite_inputs import ROOT, inputs_of, project_files, reached_from


def test_each_name_in_a_suite_is_that_of_one_file_or_folder():
    for names in SUITES.values():
        for name in names:
            assert len([*TESTS.rglob(name)]) == 1, name


def test_imports_programs_in_strings_and_quoted_paths_are_followed(tmp_path):
    test = """
import json, helper
from package.part import name

run("import scripted; scripted.main()")
run(python, "-m", "tool.command")
load(ROOT / "samples" / name, HERE / "script.py")
"""
    reached = {
        "tests/area/test_it.py": test,
        "tests/helper.py": "def f():\n    from deeper import g",
        "tests/elsewhere/deeper.py": "",
        "tests/area/script.py": "",
        "tests/area/conftest.py": "",
        "tests/conftest.py": "",
        "package/part.py": "",
        "package/imported_lazily.py": "",
        "scripted/__init__.py": "",
        "tool/command.py": "",
        "samples/one.txt": "",
    }
    others = ["tests/area/test_other.py", "tests/far/conftest.py"]
    for name, text in (reached | dict.fromkeys([*others, "unused/part.py"], "")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert reached_from([Path("tests/area/test_it.py")], tmp_path) == set(map(Path, reached))


def test_the_libraries_tests_depend_on_the_whole_package_and_not_on_the_benchmarks():
    built_from = ("jaxtorch_prim", "cuda", "kernels")
    package = {file for file in project_files(ROOT) if file.parts[0] in built_from}
    inputs = inputs_of("libraries")
    assert package and package <= inputs
    assert Path("bench/runner.py") in inputs_of("bench") - inputs
