"""Writes LeRobot datasets, odd ones too. Every frame shows its episode and its step."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FIXTURES = Path(__file__).parent / "fixtures" / "lerobot"  # Those that LeRobot itself wrote.
FPS, HEIGHT, WIDTH = 20, 64, 96
CAMERA = "observation.images.top"
TASKS = ["push", "pull", "größe"]
CODECS = {
    "h264": ("libx264", {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"}),
    "open": ("libx264", {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}),
    "long": ("libx264", {"x264-params": "keyint=250:scenecut=0"}),
    "hevc": ("libx265", {"x265-params": "keyint=12:scenecut=0:log-level=none"}),
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}),
}
_BITS = 12


def picture(episode, step):
    """Bars that spell a number, which survive compression."""
    bits = (episode * 256 + step) >> np.arange(_BITS) & 1
    return np.tile(np.repeat(bits * 255, WIDTH // _BITS)[:, None], (HEIGHT, 1, 3)).astype(np.uint8)


def shown(frames):
    """The `[episode, step]` of each of these pictures, at any size."""
    columns = (2 * np.arange(_BITS) + 1) * frames.shape[-2] // (2 * _BITS)
    numbers = (frames[..., 0, :, 0][..., columns] > 127) @ (1 << np.arange(_BITS))
    return np.stack(np.divmod(numbers, 256), -1)


def image_bytes(image, format="PNG"):
    file = io.BytesIO()
    Image.fromarray(image).save(file, format)
    return file.getvalue()


def write_video(path, frames, codec="h264", fps=FPS):
    """On a thread of its own: under root, SVT-AV1 leaves its caller at real-time priority."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_encode, path, frames, codec, fps).result()


def _encode(path, frames, codec, fps):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        name, options = CODECS[codec]
        stream = container.add_stream(name, Fraction(fps), options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def read_video(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def edit_info(folder, **changes):
    file = folder / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_feature(folder, key, **changes):
    features = json.loads((folder / "meta/info.json").read_text())["features"]
    edit_info(folder, features=features | {key: features.get(key, {}) | changes})


def edit_column(file, key, change):
    table = pq.read_table(file)
    values = change(table[key].to_pylist())
    values = pa.array(values) if isinstance(values, list) else values
    pq.write_table(table.set_column(table.column_names.index(key), key, values), file)


def _columns(episode, length, extra):
    """Each feature's dtype, shape and values."""
    steps = list(range(length))
    columns = {
        "action": ("float32", [2], [[float(episode), float(step)] for step in steps]),
        "observation.state": ("int64", [1], steps),
        "timestamp": ("float32", [1], np.float32(steps) / FPS),
        "frame_index": ("int64", [1], steps),
        "episode_index": ("int64", [1], [episode] * length),
        "task_index": ("int64", [1], [episode % len(TASKS)] * length),
    }
    for key, feature in extra.items():
        if feature is None:
            del columns[key]
        else:
            dtype, shape, value = feature
            columns[key] = (dtype, shape, [value(episode, step) for step in steps])
    return columns


def write_dataset(folder, version, lengths, extra=None, codec="h264", row_group_size=None):
    """`lengths` is by episode index. `extra` has a feature's dtype, its shape, and a function of
    the episode and step; or None to remove it. With no `codec` there is no video.

    Version 2 has two episodes in a chunk, and version 3 three in a file.
    """
    (folder / "meta").mkdir(parents=True)
    columns = {index: _columns(index, length, extra or {}) for index, length in lengths.items()}
    first = next(iter(columns.values()))
    features = {key: {"dtype": dtype, "shape": shape} for key, (dtype, shape, _) in first.items()}
    if codec:
        features[CAMERA] = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3]}
    if version == 2:
        files = [[index] for index in lengths]
        data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    else:
        files = [list(lengths)[start : start + 3] for start in range(0, len(lengths), 3)]
        data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"

    listed = []
    for number, indices in enumerate(files):
        place = {"chunk_index": number // 2, "file_index": number % 2}
        blanks = place | {"episode_chunk": indices[0] // 2, "episode_index": indices[0]}
        path = folder / data.format(**blanks)
        path.parent.mkdir(parents=True, exist_ok=True)
        table = {key: [one for i in indices for one in columns[i][key][2]] for key in first}
        pq.write_table(pa.table(table), path, row_group_size=row_group_size)
        frames = []
        for index in indices:
            entry = {"episode_index": index, "length": lengths[index]}
            start = len(frames)
            frames += [picture(index, step) for step in range(lengths[index])]
            if version == 3:
                clip = place | {"from_timestamp": start / FPS, "to_timestamp": len(frames) / FPS}
                entry |= {f"data/{key}": value for key, value in place.items()}
                entry |= {f"videos/{CAMERA}/{key}": value for key, value in clip.items()}
            listed.append(entry)
        if codec:
            write_video(folder / video.format(video_key=CAMERA, **blanks), frames, codec)

    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)][::-1]
    if version == 2:
        for name, rows in (("episodes", listed), ("tasks", tasks)):
            (folder / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    else:
        (folder / "meta/episodes/chunk-000").mkdir(parents=True)
        for number, start in enumerate(range(0, len(listed), 4)):
            path = folder / f"meta/episodes/chunk-000/file-{number:03d}.parquet"
            pq.write_table(pa.Table.from_pylist(listed[start : start + 4]), path)
        unnamed = pa.Table.from_pylist(tasks).rename_columns(["task_index", "__index_level_0__"])
        pq.write_table(unnamed, folder / "meta/tasks.parquet")
    info = {
        "codebase_version": {2: "v2.1", 3: "v3.0"}[version],
        "fps": FPS,
        "total_episodes": len(lengths),
        "chunks_size": 2,
        "splits": {"train": f"0:{max(lengths) + 1}"},
        "data_path": data,
        "video_path": video if codec else None,
        "features": features,
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def steps_of(lengths):
    """The `[episode, step]` of every frame, which is also its action."""
    return [[episode, step] for episode, length in lengths.items() for step in range(length)]


def rows_of(files):
    """All rows of a `Files`, in order."""
    (series,) = files.series.values()
    blocks = [block for chain in series.chains(True) for block in chain]
    leaves = [np.concatenate(leaf) for leaf in zip(*(block.leaves for block in blocks))]
    assert series.rows == len(leaves[0])
    return series.layout.unflatten(leaves)
