"""Tests of the import graph, the declared dependencies, the wheel and the example plugin."""

import ast
import re
import shutil
import sys
import tomllib
import zipfile
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions

import pytest
from helpers import parse_jsonl
from shell_helpers import ROOT, run_shell

from textsum_cli import __version__

PACKAGE_DIRECTORY = ROOT / "textsum_cli"
# Top to bottom, as in docs/architecture.md. A module imports only from its own layer or lower ones.
LAYERS = [
    "__init__ __main__ cli",
    "contract",
    "serving",
    "training",
    "reports",
    "decoding",
    "evaluation",
    "checkpoints",
    "search",
    "models",
    "kernels",
    "metrics",
    "results",
    "data",
    "compilation",
    "settings",
    "distributed errors memory_errors output_policy platforms registry sentences slots storage "
    "text version",
]
# The registry names these base classes in annotations only, under TYPE_CHECKING.
ANNOTATION_ONLY_IMPORTS = {
    ("textsum_cli.registry", "textsum_cli.models.base.Model"),
    ("textsum_cli.registry", "textsum_cli.search.base.Searcher"),
}
SYNTAX_TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}


def iterate_imports(tree):
    """Yield every dotted name imported in `tree`, including lazy and TYPE_CHECKING imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"relative import: {ast.unparse(node)}"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def build_import_graph():
    """Map each module of the package to the modules of the package that it imports."""
    return {
        module: {
            name if name in SYNTAX_TREES else name.rpartition(".")[0]
            for name in iterate_imports(tree)
            if name.partition(".")[0] == "textsum_cli"
            and (module, name) not in ANNOTATION_ONLY_IMPORTS
        }
        for module, tree in SYNTAX_TREES.items()
    }


def get_layer_index(module):
    part = module.split(".")[1] if "." in module else "__init__"
    return {name: i for i, layer in enumerate(LAYERS) for name in layer.split()}[part]


def test_no_module_imports_from_a_higher_layer():
    upward_imports = {
        (module, dependency)
        for module, dependencies in build_import_graph().items()
        for dependency in dependencies
        if get_layer_index(dependency) < get_layer_index(module)
    }
    assert upward_imports == set()


def test_import_graph_has_no_cycle():
    TopologicalSorter(build_import_graph()).prepare()  # CycleError lists the modules of a cycle.


def test_no_function_contains_an_import():
    local_imports = {
        (module, node.name, name)
        for module, tree in SYNTAX_TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for name in iterate_imports(node)
    }
    assert local_imports == set()


def test_imported_distributions_equal_declared_dependencies():
    def normalize_name(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Triton comes with a CUDA build of torch, and the reference implementations run without it.
    top_level_modules = {
        name.partition(".")[0] for tree in SYNTAX_TREES.values() for name in iterate_imports(tree)
    }
    top_level_modules -= {*sys.stdlib_module_names, "textsum_cli", "triton"}
    top_level_modules |= {"httptools", "uvloop"}  # uvicorn imports them
    distributions = packages_distributions()
    assert {normalize_name(distributions[module][0]) for module in top_level_modules} == set(
        map(normalize_name, project["dependencies"])
    )


@pytest.mark.parametrize("shell_name", ["bash", "zsh", "fish"])
def test_shell_completion_suggests_options(shell_name, tmp_path):
    environment = {"COMP_WORDS": "textsum decode --att", "COMP_CWORD": "2"}
    environment |= {
        "_TYPER_COMPLETE_ARGS": "textsum decode --att",
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    result = run_shell(
        "textsum", tmp_path, _TEXTSUM_COMPLETE=f"complete_{shell_name}", **environment
    )
    assert "--attention-limit" in result.stdout


def test_the_wheel_runs_outside_the_checkout_with_a_plugin(tmp_path, news_directory):
    ignore_build_files = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "project/textsum_cli", ignore=ignore_build_files)
    shutil.copytree(ROOT / "examples/plugin", tmp_path / "plugin", ignore=ignore_build_files)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "project")
    source_files = {
        str(path.relative_to(tmp_path / "project")) for path in tmp_path.glob("project/*/**/*.*")
    }
    result = run_shell(
        f"""
        pip wheel --quiet --no-deps --no-build-isolation ./project ./plugin
        pip install --quiet --no-deps --no-compile --target site *.whl
        rm -r project plugin
        export PYTHONPATH=$PWD/site PATH=$PWD/site/bin:$PATH
        python -c 'import textsum_cli; assert "/site/" in textsum_cli.__file__'
        textsum --version >&2
        textsum preprocess {news_directory}/raw --out bin/ >&2
        textsum train bin/ --arch gru --set width=32 --set kernels=plain \
            --max-steps 150 --valid-every 150 --lr 0.03 >&2
        textsum decode --search shortest --nbest 4 --set kernels=plain --out test.jsonl
        textsum evaluate test.jsonl --report report.html >&2
        cat test.jsonl
        """,
        tmp_path,
    )
    wheel_files = zipfile.ZipFile(next(tmp_path.glob("textsum_cli-*.whl"))).namelist()
    assert source_files <= set(wheel_files) and any(
        name.endswith("licenses/LICENSE") for name in wheel_files
    )
    assert f"textsum {__version__}" in result.stderr and (tmp_path / "report.html").exists()
    assert float(re.search(r"rouge1 +\S+ +\S+ +(\S+)", result.stderr)[1]) > 10
    lengths = [
        [len(candidate["hypothesis"]) for candidate in row["nbest"]]
        for row in parse_jsonl(result.stdout)
    ]
    assert len(lengths) == 30 and all(row == sorted(row) and len(row) == 4 for row in lengths)
