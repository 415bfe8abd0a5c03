"""The FP8 head against the bf16 head, on real models' hidden states."""

import os
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import fp8dist
from benchmarks import head


def english_text():
    """The file that FP8DIST_TEXT names, such as WikiText-2's, or else Python's own manual."""
    path = os.environ.get("FP8DIST_TEXT")
    return Path(path).read_text(encoding="utf-8")[:20000] if path else " ".join(topics["objects"].split())


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", head.MODELS)
def test_the_fp8_head_is_close_to_the_bf16_head(name):
    batch = head.model_batch(name, english_text(), tokens=512)
    expected = head.head_results(batch, None)
    for recipe in fp8dist.RECIPES:
        errors = head.errors(batch, head.head_results(batch, recipe), expected)
        assert errors.loss < 0.0005
        assert 0.003 < errors.hidden_grad < 0.06
        assert 0.003 < errors.weight_grad < 0.04
        assert errors.median_rare_row < 0.04
        assert errors.percentile_99_rare_row < 0.15
