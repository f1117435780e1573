"""The project as a newcomer meets it: its layout, its wheel, its examples and its notebooks."""

import ast
import os
import re
import shlex
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import find_spec

import pytest

from docs import build_reference
from hf_tts import Method, engine
from hf_tts.cli import build_parser
from tests import tiny

ROOT, SMALL = tiny.ROOT, "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODULES = ("hf_tts.generation", "hf_tts.checks", "hf_tts.http_client")  # below every layer
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INTEGRATIONS = ROOT / "docs/integrations.md"


def test_imports_point_down_the_layout_in_the_docs_and_have_no_cycle():
    layers = re.findall(r"^  (\w+)/ ", (ROOT / "docs/architecture.md").read_text().split("```")[1], re.MULTILINE)
    assert set(layers) == {path.parent.name for path in ROOT.glob("hf_tts/*/__init__.py")}
    graph = {}
    for path in ROOT.glob("hf_tts/*/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        tree = ast.parse(path.read_text())
        imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        graph[module] = {name for name in imported if name.startswith("hf_tts.")} - {module, *BASE_MODULES}
        for name in graph[module]:
            assert layers.index(name.split(".")[1]) >= layers.index(module.split(".")[1]), (module, name)
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_resolve_and_commands_parse(path, tmp_path, monkeypatch):
    text = path.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target_path = path.parent / target if target else path
        assert target_path.exists(), target
        assert not anchor or anchor in get_anchors(target_path), (target, anchor)
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", text, re.DOTALL):  # a file that commands import
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    pattern = r"^(?:.*(?:&&|\|) )?(?:hf-tts|accelerate .* hf_tts\.cli) (.*?)(?: > \S+)?$"
    for command in re.findall(pattern, text.replace("\\\n", ""), re.MULTILINE):
        arguments = shlex.split(command, comments=True)
        assert build_parser(arguments).parse_args(arguments).main


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_api_reference_is_current():
    assert build_reference.PATH.read_text() == build_reference.build_reference(), "run python -m docs.build_reference"


def test_the_page_on_custom_methods_has_every_hook():
    names = {*vars(Method), *vars(engine.Branch), *engine.__all__} - {"Branch", "Engine", "EngineOptions"}
    documented = set(re.findall(r"`(?:await |async )?(\w+)", (ROOT / "docs/custom-methods.md").read_text()))
    assert {name for name in names if not name.startswith("_")} - documented == set()


def read_examples(path):
    return "\n".join(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))


def run_examples(code, model_directory, working_directory):
    """A page's examples run in order, with a tiny model for the real one and a few rows for any Hub dataset."""
    (working_directory / "example.py").write_text(
        f"from tests.doc_setting import enter\nglobals().update(enter({model_directory!r}))\n"
        + code.replace("HuggingFaceTB/SmolLM3-3B", model_directory)
    )
    search_path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return tiny.python("example.py", cwd=working_directory, env=os.environ | {"PYTHONPATH": search_path})


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [path for path in PAGES if "```python" in path.read_text() and path != INTEGRATIONS],
    ids=lambda path: path.name,
)
def test_the_python_examples_run(path, saved, tmp_path):
    run_examples(read_examples(path), saved, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("lm_eval"), reason="lm-eval is not installed")
def test_the_budget_applies_in_a_pipeline_and_in_lm_evaluation_harness(saved, tmp_path):
    """With a minimum as high as the cap, each thought is cut, so each answer starts with the forced prefix."""
    code = read_examples(INTEGRATIONS).replace("64, answer_prefix", "64, min_thinking_tokens=64, answer_prefix")
    code = f"""
batch_sizes = []
model.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output.logits)))
{code}
assert completion.thinking_tokens <= 64 and completion.answer.startswith("The answer is"), completion
answers = [sample["resps"][0][0] for sample in evaluation["samples"]["gsm8k_cot_zeroshot"]]
assert answers and all(answer.startswith("The answer is") for answer in answers), answers
assert batch_sizes[-1] == 2
"""
    assert "exact_match" in run_examples(code, saved, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_with_a_small_model(path, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    first, *others = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert any(cell.outputs for cell in others)
    assert "MODEL = " in first.source
    first.source += f"\nMODEL, FORMAT, THINKING, ANSWER = {SMALL!r}, 'plain', 16, 8"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs(source, saved, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        tiny.python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        [target] = tmp_path.glob("*.whl")
    tiny.python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", target)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert tiny.python("-c", "import hf_tts; print(hf_tts.__file__)", **options).startswith(str(tmp_path))
    assert all((tmp_path / "site/hf_tts" / name).exists() for name in ("py.typed", "views/templates/page.js"))
    command = [tmp_path / "site/bin/hf-tts", "run", "q", "--model", saved, "--method", "sage", "--max-new-tokens", "24"]
    assert "thinking tokens" in subprocess.check_output(command, text=True, **options)


@pytest.mark.slow
def test_the_gpu_benchmark_at_toy_size():
    output = tiny.python("-m", "benchmarks.gpu", "--shape", "toy", "first_call", "batches", "slow_peers")
    assert "repeated generate_batch" in output
    assert "failed" not in output


@pytest.mark.slow
def test_the_host_benchmark_runs():
    assert tiny.python("-m", "benchmarks.host", "--repeats", "1", "--cases", "4").count("ms a step") == 4
