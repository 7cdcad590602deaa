"""What a user's path means. It is resolved once, as it comes in. Imports no TensorFlow."""

import os
import pathlib
import re

PathLike = str | os.PathLike[str]

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+:"  # Two letters or more, so that a drive is not one.
# What comes before the path in a file URL. On Windows that includes the slash before a drive.
_FILE_URL = r"^file://(localhost)?" + (r"(/?(?=[A-Za-z]:)|(?=/))" if os.name == "nt" else "(?=/)")


def resolve(path: PathLike) -> str:
    """A URL without a final slash, or an absolute local path that no `chdir` can change."""
    text = re.sub(_FILE_URL, "", os.fsdecode(path))
    if not text:
        raise ValueError('the path is empty. For the working folder, pass ".".')
    if is_url(text):
        scheme, rest = text.split("://", 1)
        if scheme == "file":
            raise ValueError(f"{text} names a host. Write file:///folder, or a plain path.")
        return f"{scheme}://{rest.rstrip('/')}"
    if re.match(f"{_SCHEME}/", text) and not os.path.exists(text.partition("/")[0]):
        raise ValueError(
            f"{text} is a URL that has lost a slash, as pathlib.Path makes it. Pass the URL as a "
            "string, with its ://."
        )
    parts = pathlib.Path(os.path.expanduser(text)).absolute().parts
    if ".." in parts:  # After a link, it means the parent of the link's target.
        last = len(parts) - parts[::-1].index("..")
        parts = (os.path.realpath(pathlib.Path(*parts[:last])), *parts[last:])
    return pathlib.Path(*parts).as_posix()


def resolve_local(path: PathLike, what: str) -> str:
    resolved = resolve(path)
    if is_url(resolved):
        raise ValueError(f"{what} must be on a local file system, found {resolved}")
    return resolved


def is_url(path: str) -> bool:
    return re.match(f"{_SCHEME}//", path) is not None


def join(folder: str, *names: str) -> str:
    return "/".join([folder.removesuffix("/"), *names])


def parent(path: str) -> str:
    """The folder that holds a resolved path. A root is its own parent."""
    if not is_url(path):
        return os.path.dirname(path)
    folder = path.rpartition("/")[0]
    return f"{folder}/" if folder.endswith(":/") else folder


def name(path: str) -> str:
    return path.rpartition("/")[2]


def canonical(path: str) -> str:
    """The same text for every path to one file."""
    return path if is_url(path) else os.path.realpath(path).replace(os.sep, "/")


def stays_inside(relative: str) -> bool:
    """Whether a path that was read from a file names something below its folder."""
    parts = relative.replace("\\", "/").split("/")
    return ":" not in parts[0] and not {"", ".", ".."} & set(parts)
