import importlib
import io
import sys

import numpy as np
import pytest
from gymnasium import spaces, wrappers
from PIL import Image

import trajectory_tools as tt
from tests.toys import Counter, Shifts, Spaces
from trajectory_tools import collectors, datasets

pytestmark = pytest.mark.slow


def collected(make, num_envs=1, **limit):
    buffers = tt.AgentBuffers(2000)
    env = collectors.make_env(make, num_envs)
    return buffers, collectors.MultiAgentDriver(env, None, buffers, seed=0).run(**limit)


def camera(shape, dtype=np.uint8):
    observed = spaces.Dict(eye=spaces.Box(0, 255, shape, dtype), arm=spaces.Box(0, 1, (2,)))
    return lambda: wrappers.TimeLimit(Spaces(observed, spaces.Discrete(2)), 5)


def test_returns_of_a_result_and_of_its_rows_agree():
    for source in (both := collected(Counter, episodes=6)):
        top, bottom = tt.plots.returns(source).axes
        assert top.lines[0].get_ydata().tolist() == both[1].returns["agent"].tolist()
        assert bottom.lines[0].get_ydata().tolist() == both[1].lengths.tolist()


def test_the_timeline_shows_when_agents_come_and_go():
    (axes,) = tt.plots.timeline(collected(Shifts, episodes=2)[0], episode=-1).axes
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(0, 4), (0, 2), (1, 2)]


def test_the_window_is_what_the_filter_makes():
    buffers, _ = collected(camera((16, 16, 3)), episodes=2)
    rollouts = datasets.single_pass(buffers["agent"], tt.Rollouts(8), 1)
    raw, _ = next(iter(rollouts))
    axes = tt.plots.window(buffers, 8, episode=1, step=1).axes
    for line, rows in ((axes[:8], raw), (axes[8:], datasets.filter_episodes(raw))):
        shown = [own.images[0].get_array() for own in line]
        np.testing.assert_array_equal(shown, rows.observation["eye"][0])
    assert [own.get_xlabel() for own in axes[8:]] == ["padding"] * 6 + [""] * 2
    assert tt.plots.window(buffers, 3, episode=0, step=0).axes[0].get_xlabel() == "no row"


@pytest.mark.parametrize("shape", [(16, 20), (16, 20, 1), (3, 16, 20), (4, 16, 20, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_images_of_every_layout(shape, dtype):
    buffers, _ = collected(camera(shape, dtype), episodes=1)
    titles = [axes.get_title() for axes in tt.plots.filmstrip(buffers, frames=2).axes]
    assert titles == ["step 0", "step 5"]
    movie = Image.open(io.BytesIO(tt.plots.gif(buffers).data))
    assert (movie.n_frames, movie.size) == (6, (160, 128))


@pytest.mark.parametrize("others", [0, 100])
def test_any_names_are_drawn_as_text(others):
    names = ["$\\bad{$", "_hidden", "a\x1b\n", *range(others)]
    buffers, _ = collected(lambda: Shifts(dict.fromkeys(names, (0, 2))), episodes=2)
    for plot in (tt.plots.returns, tt.plots.timeline, tt.plots.window):
        figure = plot(buffers)
        assert figure._repr_png_().startswith(b"\x89PNG") and figure.canvas.manager is None


def test_errors_say_what_is_missing():
    buffers, result = collected(Counter, steps=1)
    for message, plot in {
        "no whole episode": lambda: tt.plots.returns(result),
        "none is 5": lambda: tt.plots.timeline(buffers, 5),
        "expected image": lambda: tt.plots.filmstrip(buffers),
        "no agent 'bob'": lambda: tt.plots.window(buffers, agent="bob"),
        "no numeric field 'eye'": lambda: tt.plots.window(buffers, field="eye"),
    }.items():
        with pytest.raises(ValueError, match=message):
            plot()


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "trajectory_tools.plots", raising=False)
    monkeypatch.delitem(sys.modules, "trajectory_tools.analysis.figures", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        importlib.import_module("trajectory_tools.plots")
