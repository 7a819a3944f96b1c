"""Compiled models, which take too long for the usual run. `make models-check` runs this."""

import pytest
from transformers_support import check_compiled


@pytest.mark.parametrize("how", ["the model", "its forward"])
@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_a_compiled_model_stores_and_resumes(name, how):
    check_compiled(name, how)
