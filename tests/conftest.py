import gc
import os
import shutil
import uuid

import pytest
from filelock import FileLock
from hypothesis import settings

# Before the libraries that read them are imported.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW="ignore",
)
if not shutil.which("nvidia-smi"):  # SpecForge and SGLang would compile for the CPU, for minutes.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


SLOW_FIXTURES = {"prefect_url", "finished", "s3_server"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """The libraries leave millions of objects that never die, and each full collection would go through them."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_homes(tmp_path_factory):
    """Keep the tests out of the user's store, Prefect server, database and checksum cache. Models stay put."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect-home")))
        for name in ("DRAFTMILL_STORE", "PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def only_the_served_load():
    """On a CPU, timing a run's other loads would take a quarter of a served test's time. `test_bench.py` times more."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("draftmill.evaluation.servers.USUAL_LOADS", ())
        yield


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """One that all of this run's processes see."""
    folder = tmp_path_factory.getbasetemp()
    return folder if worker_id == "master" else folder.parent


def saved_once(folder, save):
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
            save(partial)
            partial.rename(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_model(shared_folder):
    from tests.support.models import save_tiny_model

    return saved_once(shared_folder / "tiny-model", save_tiny_model)


@pytest.fixture(scope="session")
def prebuilt(shared_folder, tiny_model, request):
    from tests.support.prebuilt import Prebuilt

    return Prebuilt(shared_folder, tiny_model, request)


@pytest.fixture
def generated(prebuilt, tmp_path):
    return prebuilt.generated(tmp_path)


@pytest.fixture
def validated(prebuilt, tmp_path):
    return prebuilt.validated(tmp_path)


@pytest.fixture
def finished(prebuilt, tmp_path):
    return prebuilt.finished(tmp_path)


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory, private_homes):
    """One real server for all tests."""
    from draftmill.flows.server import embedded_server, flush_reports, password_in

    home = tmp_path_factory.getbasetemp() / "prefect"
    with embedded_server(home) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_AUTH_STRING", password_in(home))  # For the commands that tests start.
        yield url
        flush_reports()


@pytest.fixture
def project(tmp_path, tiny_model):
    from tests.support.project import Project

    return Project(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def tiny_kimi(shared_folder):
    from tests.support.kimi import save_tiny_kimi

    return saved_once(shared_folder / "tiny-kimi", save_tiny_kimi)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.s3 import running_s3

    with running_s3(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of a new prefix on a real S3 server, with the environment set up to reach it."""
    from tests.support.s3 import BUCKET, use_environment

    use_environment(monkeypatch, s3_server)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.support.hub import Hub

    with Hub(tmp_path / "hub") as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # Its client keeps the endpoint that it first saw.
        monkeypatch.setenv("HF_TOKEN", "dummy")
        yield server
        server.shutdown()


@pytest.fixture
def kimi(tmp_path, tiny_kimi):
    """A project whose target is the tiny Kimi."""
    from tests.support.kimi import kimi_rows
    from tests.support.project import kimi_project

    return kimi_project(tmp_path, tiny_kimi, [row | {"system": "Be brief"} for row in kimi_rows(12)])


@pytest.fixture
def generated_kimi(kimi, shared_folder):
    """The same, with its answers stored."""

    def generate(folder):
        kimi.stages(f"store={folder}").generate()

    shutil.copytree(saved_once(shared_folder / "kimi-store", generate), kimi.store)
    return kimi


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs draftmill in this process, and gives its exit code, standard output and standard error."""
    from draftmill.cli import main

    def command(*arguments):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", os.environ.copy())
            return main([*map(str, arguments)]), *capsys.readouterr()

    return command
