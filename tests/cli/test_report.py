"""The table that ends a sweep."""

import math
import re

from jaxrl.cli.report import conclude


def entry(clip, score):
    scores = None if score is None else {"return": score, "length": 7}
    status = "diverged" if score is None else "finished"
    ending = {"status": status, "fault": {"quantity": "loss"}}
    return ending | {"overrides": {"clip": clip}, "eval": scores, "eval_greedy": scores}


def test_a_diverged_seed_ranks_below_every_score(capsys):
    scores = {
        0.1: [None, None, None],
        0.2: [500, None, None],
        0.3: [400, math.nan, math.nan],
        0.4: [300, 10, None],
        0.5: [20, 30, 40],
    }
    runs = [entry(clip, score) for clip, each in scores.items() for score in each]
    timings = dict.fromkeys(("steps_per_second", "train_seconds", "compile_seconds"), 1.0)
    assert conclude({"runs": runs, **timings}, "folder") == 1
    rows = [re.split(r"  +", x)[1:5] for x in capsys.readouterr().out.splitlines() if "clip=" in x]
    assert rows == [
        ["clip=0.5", "3", "30 (20 to 40)", "30"],
        ["clip=0.4", "2 of 3", "10 (diverged to 300)", "10"],
        ["clip=0.2", "1 of 3", "diverged (diverged to 500)", "diverged"],
        ["clip=0.3", "1 of 3", "diverged (diverged to 400)", "diverged"],
        ["clip=0.1", "0 of 3", "diverged: non-finite loss"],
    ]
