"""The GGUF file of each architecture gives the answers of transformers holding the same values."""

import pytest

from support.gguf_cases import CASES, mixed, tiny_case
from support.gguf_files import converted, write
from support.models import assert_folder_matches


@pytest.mark.parametrize("case", list(CASES)[:18])
def test_architecture(case, tmp_path):
    metadata, tensors, model = converted(tiny_case(case), mixed)
    assert_folder_matches(write(tmp_path / "model.gguf", metadata, tensors), model, tp=3, dtype="float32")
