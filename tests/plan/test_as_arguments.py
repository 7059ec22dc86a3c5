"""Errors in a Python program speak of arguments, and not of flags."""

import pytest

import bench
from bench.plan.as_arguments import with_arguments


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("set --max_batch 1, or --check False.", "set max_batch=1, or check=False."),
        ("try --precision bf16", 'try precision="bf16"'),
        ("raise --timeout_s if it is slow", "raise `timeout_s` if it is slow"),
        ("--model must name a file", "`model` must name a file"),
        ("as --model FILE.py:NAME", 'as model="FILE.py:NAME"'),
        ("""--model_args '{"vecnormalize": false}'.""", "model_args={'vecnormalize': False}."),
        ("cannot read run--model.zip", "cannot read run--model.zip"),
        ("it failed\nValueError: bad --seed 1", "it failed\nValueError: bad --seed 1"),
    ],
)
def test_a_flag_becomes_an_argument_but_a_user_s_text_stays(text, expected):
    assert with_arguments(text) == expected


@pytest.mark.parametrize("entry", ["run", "Server"])
@pytest.mark.parametrize("settings", [{"max_batch": 0}, {"precision": "fp4"}, {"model": "resnet"}])
def test_each_entry_point_does_so(entry, settings):
    with pytest.raises(bench.BadInput, match=next(iter(settings))) as caught:
        getattr(bench, entry)(**settings)
    assert "--" not in str(caught.value)
