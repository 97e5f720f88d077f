import pytest
from containers import Image, build, make_base


def built(name, *flags):
    make_base()
    build(name, *flags)
    image = Image(name)
    yield image
    image.remove()


@pytest.fixture(scope="session")
def image():
    yield from built("maskd-test")


@pytest.fixture(scope="session")
def cuda_image():
    yield from built("maskd-test-cuda", "--target=cuda")


@pytest.fixture
def volume(tmp_path_factory):
    """Makes folders as Kubernetes makes an emptyDir."""

    def make():
        folder = tmp_path_factory.mktemp("v")
        folder.chmod(0o777)
        return folder

    return make
