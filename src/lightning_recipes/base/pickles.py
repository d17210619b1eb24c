"""Reading a pickle as data: containers, strings, numbers and NumPy arrays of numbers.

A pickle can name any function to call. Each name that plain data needs leads to a stand-in here, and any other is
refused, so not even NumPy's own constructors see the file.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np


def read_pickle(path: Path) -> Any:
    """Returns the file's content, or raises `OSError` or `pickle.UnpicklingError`.

    Python 2's strings come as bytes. An array comes as an object that `np.asarray` takes.
    """
    with path.open("rb") as file:
        try:
            return _DataUnpickler(file, encoding="bytes").load()
        except pickle.UnpicklingError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            raise pickle.UnpicklingError(str(error)) from None


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.dtype = np.dtype(code.decode() if isinstance(code, bytes) else code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}, and not of numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, content: Any = b"", dtype: Any = None, shape: Any = (), order: Any = "C", *_: object) -> None:
        self.content, self.stored_type, self.shape, self.order = content, dtype, shape, order

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, self.stored_type, is_fortran, self.content = state
        self.order = "F" if is_fortran else "C"

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return np.frombuffer(self.content, self.stored_type.dtype).reshape(self.shape, order=self.order)


def _as_bytes(content: Any = b"", *_: object) -> bytes:
    """Python 3 writes bytes as Latin-1 text in Python 2's format."""
    return content.encode("latin-1") if isinstance(content, str) else bytes(memoryview(content))


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy._reconstruct": lambda *_: _Array(),
    "numpy._frombuffer": _Array,
    "numpy.scalar": lambda dtype, content: np.asarray(_Array(content, dtype)).item(),
    **dict.fromkeys(("_codecs.encode", "builtins.bytearray", "__builtin__.bytearray"), _as_bytes),
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := _STAND_INS.get(f"{module.partition('.')[0]}.{name}")) is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and opening it could run code")
        return stand_in
