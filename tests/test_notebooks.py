import re
from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def kinds_of_output(notebook):
    """For each code cell, what it shows. Figures may move from one JAX to the next, but a picture stays a picture."""
    cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    shown = ([each for each in cell.outputs if each.get("name") != "stderr"] for cell in cells)
    return [{kind for each in outputs for kind in each.get("data", [each.output_type])} for outputs in shown]


def test_there_are_notebooks():
    assert len(NOTEBOOKS) >= 6


@each_notebook
def test_a_notebook_is_readable_without_running(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    assert outputs and not any(each.output_type == "error" or each.get("name") == "stderr" for each in outputs)
    assert not re.search(r"(?<![\w+/])/(home|root|tmp|work|Users)/|site-packages", path.read_text(encoding="utf-8"))
    assert path.stat().st_size < 200_000


@pytest.mark.notebooks
@each_notebook
def test_a_notebook_runs_and_shows_what_it_showed(path, tmp_path):
    from nbclient import NotebookClient

    notebook = nbformat.read(path, 4)
    committed = kinds_of_output(notebook)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert kinds_of_output(notebook) == committed
