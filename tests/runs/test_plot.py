"""What `plot` draws, read from the figure itself."""

from pathlib import Path

import numpy as np
import pytest

from jaxrl.runs import plot
from jaxrl.runs.output import figures
from jaxrl.runs.output.curves import quartiles
from tests.made_up import made_up

HERE = Path()
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """Plots, and returns the figure."""
    monkeypatch.chdir(tmp_path)
    saved, save = [], figures.save_figure
    monkeypatch.setattr(figures, "save_figure", lambda x, out: (saved.append(x), save(x, out)))
    return lambda folders, out="a.png": (plot(folders, out), saved[-1])[1]


def legend(figure):
    [found] = figure.legends or [figure.axes[0].get_legend()]
    return [text.get_text() for text in found.get_texts()]


def test_each_task_has_a_panel_and_each_method_one_colour(drawn):
    for name, agent, env, score in ["1pA2", "2qA3", "3qB4", "4pB5"]:
        made_up(HERE / name, [10 * int(score)] * 2, f"absent:{agent}", env)
    figure = drawn(".")
    assert [axes.get_title() for axes in figure.axes] == ["A", "B"]
    assert legend(figure) == ["p (2 seeds)", "q (2 seeds)"]
    colours = {x.get_ydata()[-1]: x.get_color() for axes in figure.axes for x in axes.lines}
    assert colours[20] == colours[50] != colours[30] == colours[40]
    assert legend(drawn(["1", "2"])) == ["1 (2 seeds)", "2 (2 seeds)"]
    assert legend(drawn({"x": "1", "y": "2"})) == ["x (2 seeds)", "y (2 seeds)"]


def test_a_diverged_seed_counts_as_the_lowest_return_from_then_on(drawn):
    path = made_up(HERE / "a", [300, 100, "diverged"]) / "metrics.csv"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:16] + [x for x in lines[16:] if not x.startswith("2,")]))
    [line] = drawn("a").axes[0].lines
    assert line.get_ydata()[-1] == pytest.approx(100)


def test_a_small_sweep_has_a_legend_and_a_large_one_a_colour_bar(drawn):
    made_up(HERE / "small", [20] * 8, sweep={"epochs": [1, 2], "clip": [0.1, 0.2]})
    assert legend(drawn("small"))[1] == "epochs=1, clip=0.2 (2 seeds)"
    limits = [0.5, "none", *range(10, 0, -1)]
    made_up(HERE / "large", [20] * 24, sweep={"epochs": [1, 2], "max_grad_norm": limits})
    figure = drawn("large")
    panel, bar = figure.axes
    assert (bar.get_ylabel(), legend(figure)) == ("max_grad_norm", ["epochs=1", "epochs=2"])
    assert [x.get_text() for x in bar.get_yticklabels()] == ["0.5", *map(str, range(1, 11)), "none"]
    assert len({(tuple(x.get_color()), x.get_linestyle()) for x in panel.lines}) == 24


@pytest.mark.parametrize(
    ("lost", "gap"),
    [(slice(11, 25), (250, 650)), (slice(11, None), (250, 1000)), (slice(1, 9), (0, 250))],
)
def test_missing_rows_show_as_a_gap(drawn, capsys, lost, gap):
    path = made_up(HERE / "a", [50, 60]) / "metrics.csv"
    lines = path.read_text().splitlines(keepends=True)
    del lines[lost]
    path.write_text("".join(lines))
    figure = drawn("a")
    steps, values = figure.axes[0].lines[0].get_data()
    inside = (gap[0] < steps) & (steps < gap[1])
    assert inside.any() and (np.isnan(values) == inside).all()
    assert figure.axes[0].get_xlim()[1] >= 1000 and "rows missing" in legend(figure)
    assert f"between steps {gap[0]} and {gap[1]:,}" in capsys.readouterr().err


def test_names_stay_text(drawn):
    import matplotlib

    names = ["$a^$", "_first", r"b\$x\alpha$", "実験"]
    for name in names:
        made_up(HERE / name, [20])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        drawn(names, "a.svg")
    picture = Path("a.svg").read_text("utf-8")
    assert all(f">{name}</text>" in picture for name in names[:3])
    assert ">実験<" in picture or r">\u5b9f\u9a13<" in picture  # as the machine's fonts allow


def test_a_character_is_drawn_by_any_font_that_has_it(drawn):
    made_up(HERE / "ⓐ", [20])  # of matplotlib's own fonts, only STIX has it
    assert legend(drawn("ⓐ")) == ["ⓐ"]


@pytest.mark.parametrize(
    ("ends", "last"), [((50, 51, 90), 52), ((20, 90, 90), 90), ((20, 90), 90), ((90,), 90)]
)
def test_a_learning_curve_ends_with_most_of_its_seeds(ends, last):
    curves = [np.stack([np.arange(end + 1.0), np.full(end + 1, end)], 1) for end in ends]
    steps, _, middle, _ = quartiles(curves)
    assert steps[-1] == last
    assert middle[0] == np.median(ends)
