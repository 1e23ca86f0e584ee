"""Imports point one way. The sources are read, so imports inside functions count too."""

import ast
import functools
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each layer imports only from those before it.
LAYERS = [
    "errors",
    "_compat",
    "_native",
    "kernels",
    "objects",
    "ir",
    "pytrees",
    "guard",
    "exchange",
    "tracing",
    "jax_in_torch",
    "passes",
    "autograd",
    "programs",
    "runtime",
    "backends",
    "primitive",
    "modules",
    "checkpoints",
    "calls",
    "scan_layers",
    "api",
    "__init__",
    "nnx",
    "equinox",
    "diagnostics",
    "__main__",
]
WITHOUT_JAX = "objects", "ir", "guard", "tracing", "passes", "autograd", "programs"
WITH_BOTH = "pytrees", "exchange", "jax_in_torch"


def sources(layer):
    """Each file of a layer, with the package that it installs into."""
    package = ROOT / "jaxtorch_prim"
    for path in [*package.glob(f"{layer}.py"), *package.glob(f"{layer}/**/*.py")]:
        yield path, ".".join(path.parent.relative_to(ROOT).parts)
    if layer == "kernels":
        yield from ((path, "jaxtorch_prim.kernels") for path in (ROOT / "kernels").glob("*.py"))


def references(layer):
    return (found for source in sources(layer) for found in references_in(*source))


def references_in(path, package):
    """The dotted names that a file imports or reads from `jax` and `torch`, and where."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names = [name] if (name := ast.unparse(node)).startswith(("jax.", "torch.")) else []
        for name in names:
            yield name.split("."), f"{path.relative_to(ROOT)}:{node.lineno} {name}"


def test_every_part_of_the_package_has_a_layer():
    entries = (ROOT / "jaxtorch_prim").iterdir()
    names = {path.name.split(".")[0] for path in entries} - {"__pycache__", "py"}
    assert names == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    def rank(name):
        return LAYERS.index(name[1] if name[1:] and name[1] in LAYERS else "__init__")

    ours = [(name, where) for name, where in references(layer) if name[0] == "jaxtorch_prim"]
    assert not [where for name, where in ours if rank(name) > LAYERS.index(layer)]


def test_no_files_import_each_other():
    files = {
        f"{package}.{path.stem}".removesuffix(".__init__"): (path, package)
        for layer in LAYERS
        for path, package in sources(layer)
    }

    def file_of(name):
        return ".".join(name) if ".".join(name) in files or not name else file_of(name[:-1])

    imports = {
        module: {file_of(name) for name, _ in references_in(*source) if "_native" not in name}
        - {"", module}
        for module, source in files.items()
    }
    assert "jaxtorch_prim.programs.program" in imports["jaxtorch_prim.programs.call"]
    graphlib.TopologicalSorter(imports).prepare()  # Its error names the cycle.


def test_no_function_imports_a_part_of_the_package():
    hidden = [
        str(path.relative_to(ROOT))
        for layer in LAYERS
        for path, _ in sources(layer)
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, (ast.Import, ast.ImportFrom))
        and re.match(r"\w+ (\.|jaxtorch_prim)", ast.unparse(node))
    ]
    # Those two put off importing Triton, which is optional.
    assert set(hidden) == {"kernels/copy.py", "kernels/toolchain.py"}


def test_only_backends_know_which_backend_they_have():
    asks = re.compile(r"backend(\.name)? (==|!=|in|not in) |isinstance\([\w.]*backend\b")
    files = [path for layer in LAYERS if layer != "backends" for path, _ in sources(layer)]
    lines = [line for path in files for line in path.read_text().splitlines()]
    assert not [line for line in lines if asks.search(line.partition("#")[0])]


@pytest.mark.parametrize(
    ("layer", "own", "other"),
    [
        *((name, "torch", "jax") for name in WITHOUT_JAX),
        ("primitive", "jax", "torch"),
    ],
)
def test_programs_know_no_jax_and_the_primitive_knows_no_torch(layer, own, other):
    def crosses(name):
        if name[:2] == ["jaxtorch_prim", "_compat"]:
            return not name[2].startswith((own, "versions"))
        return name[0] in (other, f"{other}lib") or (
            name[0] == "jaxtorch_prim" and name[1] in WITH_BOTH
        )

    assert any(name[0] == own for name, _ in references(layer))
    assert not [where for name, where in references(layer) if crosses(name)]


def private_names(path):
    """The private names that a file reads from any object or module but our own and Python's."""
    ours = {"_replace", "_make", "_fields", "_getframe", "_current_frames", "_compat", "_native"}
    for layer in LAYERS:
        ours.update(name for other, _ in sources(layer) for name in defined_names(other))
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names = ".".join(dotted).split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = [str(getattr(node.args[1], "value", ""))]
        yield from (n for n in names if re.fullmatch(r"_[a-zA-Z]\w*", n) and n not in ours)


@functools.cache
def defined_names(path):
    """The methods and attributes that a file's classes define."""
    nodes = [] if "_compat" in path.parts else list(ast.walk(ast.parse(path.read_text())))
    stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return {
        *(node.name for node in nodes if isinstance(node, ast.FunctionDef)),
        *(node.attr for node in stored if ast.unparse(node.value) == "self"),
    }


def test_only_compat_reaches_private_names_of_jax_and_torch():
    found = {path: set(private_names(path)) for layer in LAYERS for path, _ in sources(layer)}
    assert {"_schema", "_buffers"} <= set().union(*found.values())
    assert not {
        path: names for path, names in found.items() if names and "_compat" not in path.parts
    }
