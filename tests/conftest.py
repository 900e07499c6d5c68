import logging
import os
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Kernels are really compiled, and the user's cache is left alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HSR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _usual_logging():
    """A command sets the packages' log levels, which would outlast its test."""
    yield
    for package in "hsr_runtime", "hsr_train", "hsr_export", "hsr_bench":
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real cubes, which are not part of the project."""
    folder = os.environ.get("HSR_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set HSR_TEST_DATA to the folder of real cubes")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """exported(name) is the bundle of a model in tiny_models.MODELS. Do not change it."""
    from tiny_models import tiny_bundle

    # Where there is no PyTorch, as on a Jetson, the bundles come from another environment.
    folder = os.environ.get("HSR_TEST_BUNDLES") or tmp_path_factory.mktemp("bundles")
    return partial(tiny_bundle, Path(folder))


@pytest.fixture(scope="session")
def builtin():
    """The built-in x4 model, which has trained weights."""
    from hsr_runtime import Upscaler

    with Upscaler(scale=4, backend="cpu") as upscaler:
        yield upscaler


@pytest.fixture(scope="session", params=["built-in", "with pools"])
def trained(request):
    """The built-in x4 model, and then a small trained network that pools over the scene."""
    from hsr_runtime import Upscaler

    if request.param == "built-in":
        return request.getfixturevalue("builtin")
    pooled = Upscaler(Path(__file__).parent / "trained/pudpn-pools.pt", backend="torch")
    assert pooled.spec.has_pools
    return pooled
