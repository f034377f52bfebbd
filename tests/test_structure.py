"""The direction of imports, and what runs without torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import sio

SOURCE = Path(sio.__file__).parent
LAYERS = (
    "support logs losses meaning answers prompts data model backends storage inference evaluation prediction "
    "live training reports commands trl inspect cli"
)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


@pytest.mark.slow
def test_imports_point_down():
    layers, upward = LAYERS.split(), []
    for path in set(SOURCE.rglob("*.py")) - set(SOURCE.glob("__*__.py")):
        allowed = layers[: 1 + layers.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))]
        names = [name for name in imported(path) if name.startswith("sio.")]
        upward += [(path.name, name) for name in names if name.split(".")[1] not in allowed]
    assert not upward


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "from sio.cli import app; app(['--help'], standalone_mode=False)",
        "from sio.training.resolve import resolve; "
        "resolve('labelled', 'task.toml', sio.Task(), {'model': 'm'})",
        "from sio.cli import app; "
        "app(['compare', 'evaluation', 'evaluation', '--out', sys.argv[1]], standalone_mode=False)",
        "sio.grade",
        "sio.predict",
        "sio.serve, sio.wrap",
    ],
)
def test_what_needs_no_model_imports_no_torch(code, tmp_path):
    script = f"import sys, sio\n{code}\nsys.exit('torch' in sys.modules)"
    folder = Path(__file__).parent / "stored" / "format-1"
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=folder, check=True)
