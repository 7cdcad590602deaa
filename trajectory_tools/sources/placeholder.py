"""What the function of `map_episodes` gets in place of images that are still encoded."""

from typing import NoReturn

from numpy.lib.mixins import NDArrayOperatorsMixin

from trajectory_tools.schema.specs import Spec


class Placeholder(NDArrayOperatorsMixin):
    """One episode's images. It has their shape and dtype, and refuses whatever needs a value."""

    def __init__(self, name: str, spec: Spec, rows: int) -> None:
        self._name, self.shape, self.dtype = name, (rows, *spec.shape), spec.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<placeholder for {self._name}: {self.dtype}{list(self.shape)}>"

    def copy(self) -> "Placeholder":
        """It cannot be changed, so it serves as its own copy."""
        return self

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Placeholder":
        return self

    def _refusal(self) -> str:
        return (
            f"field {self._name!r} is a placeholder for encoded images, which map_episodes can "
            "move, rename or drop, but not compute with. Resize them with tt.Files(image_size=), "
            "change them in the dataset's map, or decode them first with tt.load."
        )

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(self._refusal())

    __array__ = __array_ufunc__ = __getitem__ = __setitem__ = __bool__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self._refusal())
