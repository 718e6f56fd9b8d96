"""A site that is alone, and compresses nothing, ends with the plain loop's weights and buffers."""

import sys

import pytest
import torch
from alone import IDIOMS
from safetensors.torch import load_file
from support import TESTS, mpirun


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    done = mpirun(2, sys.executable, TESTS / "alone.py", root)
    assert done.returncode == 0, done.stderr[-4000:]
    return root


@pytest.mark.parametrize("name", [idiom.__name__ for idiom in IDIOMS])
def test_one_site_ends_as_the_plain_loop_does(results, name):
    site, plain = (load_file(results / f"{name}-{way}.safetensors") for way in ("site", "plain"))
    torch.testing.assert_close(site, plain, atol=1e-5, rtol=1e-4)
