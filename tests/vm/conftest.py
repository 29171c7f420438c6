"""Checks that need a whole machine. docs/testing.md says how to run them."""

import pytest

from tests.vm import image
from tests.vm.machine import Machine


@pytest.fixture(scope="session")
def vm_image(tmp_path_factory):
    try:
        return image.build(tmp_path_factory.mktemp("image"))
    except OSError as error:
        pytest.exit(str(error), returncode=1)


@pytest.fixture(scope="module")
def vm(vm_image, tmp_path_factory):
    """A booted machine with the working tree in /src, installed in /opt/bidwire. One for each module."""
    with Machine(vm_image, tmp_path_factory.mktemp("vm")) as machine:
        yield machine
