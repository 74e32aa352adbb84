"""The library's advice, in the terms of the command line."""

import re

_AS_FLAGS = {
    r"`(separator|decimal|header|skip|missing|text|sheet|encoding|test|folds)`": r"--\1",
    r"from 1, or False for none": "from 1, or 0 for none",
    r"\b(above|cap)=(t\b|[-\d.]+)": r"--\1 \2",
    r'scale="(\w+)"': r"--scale \1",
    r"`(contrast|slope)`": r"--\1",
    r"MLP\(linear=(\[.*?\])\)": r"linear = \1 in a --model file",
    r"check=True": "--check",
    r"run(\s)check\(\)": r"pass\1--check",
    r"shuffle=False": "--no-shuffle",
    r"`prediction.outside`": "--outside",
    r"`day_first`": "--day-first or --month-first",
    r'likelihood="(regression|classification)"': r"--task \1",
    r'use likelihood="(\w+)"': r'put likelihood = "\1" in a --model file',
    r'(likelihood|skip)="(\w+)"': r'\1 = "\2" in a --model file',
    r'likelihood=likelihoods.Hurdle\((".+?)\)': (
        r'likelihood = {name = "hurdle", base = \1} in a --model file'
    ),
    r"(whiten=True|squash=True|start=posterior\)|check\(trials=\d+\))": r"\1 in Python",
}


def as_flags(message: object) -> str:
    """Rewrite a message of the library's with the command line's flags."""
    text = str(message)
    for pattern, flag in _AS_FLAGS.items():
        text = re.sub(pattern, flag, text)
    return text
