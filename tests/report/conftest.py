import shutil

import pytest

import covan_jax as covan
from covan_jax.profiling.recording import profile_call
from tests.regression.programs import MATRIX, written
from tests.report.pages import OPENED, chromium

MODEL = """
def scaled(x):
    return x / 7

def f(x):
    first = jnp.sin(x)
    unused = jnp.cos(x)
    second = jnp.sin(x)
    product = scaled(first) @ second
    return jnp.tanh(product) + x  # a private remark
"""


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return written(tmp_path_factory.mktemp("project") / "model.py", MODEL)["f"]


@pytest.fixture(scope="session")
def profiled(model):
    profile, record = profile_call(model, [MATRIX], steps=3)
    return profile, covan.Provenance(record.tables)


@pytest.fixture(scope="session")
def record(profiled):
    return profiled[1]


@pytest.fixture(scope="session")
def unfused(model):
    return covan.trace(model, MATRIX, compiler_options={"xla_disable_hlo_passes": "fusion"})


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if the page logs anything, or asks for another file."""
    complaints, contexts = [], []

    def open_page(path, fragment="", **options):
        size = {"width": 1500, "height": 1000}
        contexts.append(browser.new_context(viewport=size, offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(20_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", lambda it: it.url == path.as_uri() or complaints.append(it.url))
        page.goto(path.as_uri() + fragment)
        page.wait_for_selector(OPENED)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not complaints
