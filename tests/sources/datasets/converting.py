"""Converts a published dataset as a user would."""

import numpy as np

import replaycli
from tests.support import run


def converted(source, folder, *flags):
    """The output's rows, with text in place of codes, and what the command said."""
    result = run("convert", source, "-o", folder / "out.h5", "--force", *flags)
    assert result.exit_code == 0, result.stderr
    with replaycli.open(folder / "out.h5") as buffer:
        rows = buffer[:]
        for name, field in buffer.fields.items():
            rows[name] = rows[name] if field.labels is None else np.array(field.labels)[rows[name]]
    return rows, " ".join(result.stderr.split())


def refusal(source, folder, *flags):
    """The error with which it fails, leaving no output."""
    result = run("convert", source, "-o", folder / "refused.h5", *flags)
    assert result.exit_code == 1
    assert not (folder / "refused.h5").exists()
    return " ".join(result.stderr.split())


def rows_drawn_for_imitation(path):
    """How many distinct rows a sampler of observations and actions gives, when asked for as many as there are."""
    with replaycli.open(path) as buffer:
        sampler = replaycli.UniformSampler(buffer, fields=["observations", "actions"], replace=False, seed=0)
        return len(set(sampler.sample(len(buffer))["indices"].tolist()))
