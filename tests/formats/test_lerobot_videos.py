"""Every row gets its own frame, or an error."""

import concurrent.futures

import numpy as np
import psutil
import pytest

import trajectory_tools as tt
from tests.lerobot_files import (
    CAMERA,
    FPS,
    HEIGHT,
    WIDTH,
    edit_column,
    edit_feature,
    picture,
    read_video,
    rows_of,
    shown,
    steps_of,
    write_dataset,
    write_video,
)
from trajectory_tools.formats import images
from trajectory_tools.formats.lerobot import decoders
from trajectory_tools.store import encoded

LENGTHS = {0: 31, 1: 50, 2: 7, 3: 26}


def frames_of(path, **options):
    return rows_of(tt.Files(path, **options)).observation["images"]["top"]


def gatherer(path):
    """A function that decodes the frames of some rows, as a batch does."""
    (series,) = tt.Files(path).series.values()
    ((field, containers),) = series.containers.items()
    blocks = [block for chain in series.encoded_chains(True) for block in chain]
    values = np.concatenate([block.leaves[field] for block in blocks])
    return lambda rows: encoded.decoded(containers, values[rows], series.layout.specs[field])


@pytest.fixture
def calls(monkeypatch):
    """The names of the decoders' steps that were taken."""
    made = []

    def counted(method):
        def call(*args):
            made.append(method.__name__)
            return method(*args)

        return call

    for name in ("__init__", "_seek", "_advance"):
        monkeypatch.setattr(decoders.Decoder, name, counted(getattr(decoders.Decoder, name)))
    return made


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["h264", "open", "long", "hevc", "av1"])
@pytest.mark.parametrize("version", [2, 3])
def test_any_rows_in_any_order_on_any_thread(tmp_path, version, codec):
    gather = gatherer(write_dataset(tmp_path, version, LENGTHS, codec=codec))
    expected = np.concatenate([read_video(file) for file in sorted(tmp_path.rglob("*.mp4"))])
    assert shown(expected).tolist() == steps_of(LENGTHS)
    random = np.random.default_rng(0)
    batches = [[row] for row in reversed(range(len(expected)))]
    batches += [random.integers(len(expected), size=size) for size in (2, 5, 20, 200) * 3]
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for rows, found in zip(batches, threads.map(gather, batches)):
            assert np.array_equal(found, expected[rows])


def test_readers_in_order_decode_each_frame_once(tmp_path, calls):
    gather = gatherer(write_dataset(tmp_path, 3, {0: 60, 1: 60}))
    for start in range(0, 60, 3):
        for episode in (0, 1):
            found = shown(gather(60 * episode + start + np.arange(3)))
            assert found.tolist() == [[episode, start + step] for step in range(3)]
    assert calls.count("_seek") == 2 and calls.count("_advance") == 120


def test_distant_frames_are_sought(tmp_path, calls):
    gather = gatherer(write_dataset(tmp_path, 3, {0: 250}))
    assert shown(gather([3, 120, 245]))[:, 1].tolist() == [3, 120, 245]
    assert calls.count("_advance") <= 3 * 12


def test_opening_and_the_table_touch_no_video(tmp_path, calls):
    files = tt.Files(write_dataset(tmp_path, 2, LENGTHS))
    assert tt.episode_table(files)["length"].tolist() == list(LENGTHS.values())
    assert calls == []


def test_open_files_are_bounded(tmp_path, monkeypatch):
    lengths = dict.fromkeys(range(8), 2)
    pool = decoders._Pool()
    pool._most_idle = 3
    monkeypatch.setattr(decoders, "_pool", lambda process: pool)
    assert shown(frames_of(write_dataset(tmp_path, 2, lengths))).tolist() == steps_of(lengths)
    assert sum(str(tmp_path) in file.path for file in psutil.Process().open_files()) == 3


def test_sizes(tmp_path):
    path = write_dataset(tmp_path, 2, {0: 5})
    whole, small = read_video(next(path.rglob("*.mp4"))), np.zeros((5, 20, 36, 3), np.uint8)
    for frame, target in zip(whole, small):
        images.put(frame, target)
    edit_feature(path, CAMERA, shape=[3, HEIGHT, WIDTH], names=["height", "width", "channel"])
    assert np.array_equal(frames_of(path), whole)
    edit_feature(path, CAMERA, shape=[HEIGHT, WIDTH, 1])
    assert np.array_equal(frames_of(path), whole[..., :1])
    edit_feature(path, CAMERA, shape=[WIDTH, HEIGHT, 3])
    with pytest.raises(ValueError, match=r"\(96, 64\), found \(64, 96\).*image_size="):
        frames_of(path)
    assert np.array_equal(frames_of(path, image_size=(20, 36)), small)


@pytest.mark.parametrize("version", [2, 3])
def test_a_clock_that_starts_late_moves_no_frame(tmp_path, version):
    extra = {"timestamp": ("float32", [1], lambda _, step: (step + 1) / FPS - 2e-5)}
    path = write_dataset(tmp_path, version, LENGTHS, extra)
    assert shown(frames_of(path)).tolist() == steps_of(LENGTHS)


def test_rows_that_were_trimmed_keep_their_frames(tmp_path):
    extra = {"timestamp": ("float32", [1], lambda _, step: (step + 3) / FPS)}
    path = write_dataset(tmp_path, 2, {0: 4}, extra)
    write_video(next(path.rglob("*.mp4")), [picture(0, step) for step in range(9)])
    assert shown(frames_of(path))[:, 1].tolist() == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("count", "fps", "message"),
    [
        (9, FPS, "expected at least 10 frames, found 9"),
        (10, 2 * FPS, "a frame at 0.2500 s, but it ends before"),
        (10, 19, "a frame at 0.0500 s, but the next is at 0.0526"),
    ],
)
def test_a_short_or_misaligned_video(tmp_path, count, fps, message):
    path = write_dataset(tmp_path, 2, {0: 10, 1: 3})
    frames = [picture(0, step) for step in range(count)]
    write_video(next(path.rglob("*0.mp4")), frames, fps=fps)
    with pytest.raises(ValueError, match=f"episode_000000.mp4.*{message}"):
        frames_of(path)
    with pytest.warns(UserWarning, match="left out 1 of 2"):
        assert shown(frames_of(path, salvage=True)).tolist() == steps_of({1: 3})


def test_no_episode_takes_the_frames_of_the_next(tmp_path):
    path = write_dataset(tmp_path, 3, {0: 4, 1: 4})
    file = next(path.glob("meta/episodes/*/*"))
    edit_column(file, f"videos/{CAMERA}/from_timestamp", lambda starts: [1 / FPS, starts[1]])
    with pytest.raises(ValueError, match="episode 0.*expected timestamps within its 0.1500 s"):
        frames_of(path)


def test_damage_inside_a_frame_is_not_painted_over(tmp_path):
    path = write_dataset(tmp_path, 2, {0: 10})
    file = next(path.rglob("*.mp4"))
    write_video(file, np.random.default_rng(0).integers(256, size=(10, 64, 96, 3), dtype=np.uint8))
    contents = bytearray(file.read_bytes())
    contents[3000:3500] = bytes(500)
    file.write_bytes(contents)
    with pytest.raises(ValueError, match="episode_000000.mp4 is damaged"):
        frames_of(path)


def test_a_playlist_is_not_followed(tmp_path):
    path = write_dataset(tmp_path, 2, {0: 3, 1: 3})
    next(path.rglob("*0.mp4")).write_text("ffconcat version 1.0\nfile episode_000001.mp4\n")
    with pytest.raises(ValueError, match="episode_000000.mp4 is damaged"):
        frames_of(path)
