"""Every Python example in the README and docs runs, as a script with no main guard; so does
every notebook, in a real kernel. They run at reduced size, and the README's in full too."""

import re
import subprocess
import sys

import nbclient
import nbformat
import pytest
from cases import ROOT, mostly_slow

REDUCE = f"import runpy; runpy.run_path({str(ROOT / 'tests' / 'reduced.py')!r})"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES
}


def run_script(lines, folder):
    (folder / "example.py").write_text("\n".join(lines), "utf-8")
    return subprocess.run([sys.executable, "example.py"], cwd=folder).returncode


@pytest.mark.parametrize("page", mostly_slow(filter(EXAMPLES.get, EXAMPLES), ["README.md"]))
def test_examples_run(page, tmp_path):
    assert run_script([REDUCE, *EXAMPLES[page]], tmp_path) == 0


@pytest.mark.slow
def test_the_readmes_example_runs_at_full_size(tmp_path):
    assert run_script(EXAMPLES["README.md"], tmp_path) == 0


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in stored)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(REDUCE))
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
