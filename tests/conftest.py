import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():  # before anything imports Triton, as transformers may
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def data():
    """Real benchmarks, traces and tokenizers, which are not part of the repository."""
    if not os.environ.get("HF_TTS_TEST_DATA"):
        pytest.skip("HF_TTS_TEST_DATA is not set")
    return Path(os.environ["HF_TTS_TEST_DATA"])


@pytest.fixture(scope="session")
def tokenizer():
    from tests import tiny

    return tiny.tokenizer()


@pytest.fixture(scope="session")
def model(tokenizer):
    from tests import tiny

    return tiny.model("llama", tokenizer)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder with a tiny model whose tokenizer can write any text."""
    from tests import tiny

    folder, tokenizer = tmp_path_factory.mktemp("model"), tiny.tokenizer(all_bytes=True)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}  # the least that 4-bit kernels take
    tiny.model("llama", tokenizer, **sizes, initializer_range=0.15).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=path) as chromium:
        yield chromium


@pytest.fixture
def page(browser):
    """A browser tab, 1,200 pixels wide, in which any script error fails the test."""
    with browser.new_context(viewport={"width": 1200, "height": 900}) as context:
        tab, errors = context.new_page(), []
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
        assert not errors
