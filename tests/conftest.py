import os

import pytest
from hypothesis import settings

import voxrt
from exports import Exports
from seeded import save_checkpoint
from sound_server import server  # noqa: F401 (a fixture)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

REAL_WEIGHTS = {"cache", "model", "tiny", "smollm"}


def pytest_collection_modifyitems(items):
    for item in items:
        if REAL_WEIGHTS & set(item.fixturenames):
            item.add_marker(pytest.mark.checkpoint)


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """No test touches the user's own cache."""
    folder = os.environ.get("VOXRT_TEST_CACHE") or tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOXRT_CACHE", str(folder))
        yield voxrt.catalog.cache_folder()


@pytest.fixture(scope="session")
def cache(cache_folder):
    """Exports a real checkpoint into the cache, once."""
    import voxrt_exporters

    def export(name, precision=None):
        folder = cache_folder / (f"{name}-{precision}" if precision else name)
        if not folder.exists():
            try:
                voxrt_exporters.export(name, folder, precision=precision)
            except voxrt.ExportError as error:
                if "could not download" in str(error):
                    pytest.skip(f"{name} cannot be downloaded here")
                raise
        return folder

    return export


@pytest.fixture(scope="session")
def model(cache):
    """The default model, on real weights."""
    return voxrt.load(cache("whisper-base"), threads=2)


@pytest.fixture(scope="session")
def seeded_checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def seeded(seeded_checkpoint, tmp_path_factory):
    """The seeded Whisper's bundles, by a name such as "onnx-int8"."""
    return Exports(seeded_checkpoint, tmp_path_factory.mktemp("seeded"))


@pytest.fixture(scope="session")
def seeded_bundle(seeded):
    return seeded["onnx-int8"]


@pytest.fixture(scope="session")
def tiny(cache_folder):
    """whisper-tiny's bundles, on real weights."""
    return Exports("whisper-tiny", cache_folder / ".tiny")
