import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import npulab

ROOT = Path(__file__).parent.parent.parent
FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]


def test_the_wheel_holds_the_source_tree_and_nothing_else(tmp_path):
    expected = set()
    for package, folder in FOLDERS.items():
        copy = shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
        inside = (file.relative_to(copy) for file in copy.rglob("*") if file.is_file())
        expected |= {f"{package.replace('.', '/')}/{file.as_posix()}" for file in inside}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_a_users_own_modules_shadow_nothing(tmp_path):
    for name in FOLDERS.values():
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    program = "import npulab; print(npulab.optimize(npulab.load('demo:mlp'), check=False).graph.name)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True).stdout


def test_every_public_name_loads_and_is_in_the_manual():
    manual = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in npulab.__all__ if getattr(npulab, name) is None or f"`{name}" not in manual] == []
