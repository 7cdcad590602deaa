"""Every format that can be read or written."""

from trajectory_tools.formats.format import Format
from trajectory_tools.formats.hdf5 import Hdf5
from trajectory_tools.formats.lerobot import LeRobot
from trajectory_tools.formats.minari import Minari
from trajectory_tools.formats.rlds import Rlds
from trajectory_tools.formats.tfrecord import TFRecord

TFRECORD, RLDS, MINARI, HDF5 = TFRecord(), Rlds(), Minari(), Hdf5()
FORMATS: dict[str, Format] = {
    format.name: format for format in (TFRECORD, RLDS, MINARI, HDF5, LeRobot())
}


def format_of(folder: str) -> Format | None:
    """The format of the dataset that this folder is, if it is one."""
    return next((format for format in FORMATS.values() if format.is_dataset(folder)), None)
