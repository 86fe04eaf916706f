"""Named arrays as bytes: a NumPy archive, which holds no pickle."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np

from tex.errors import ArgumentError
from tex.runtime.ndarray import NDArray, array, empty

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

FORMAT = 1


def save_param_dict(params: Mapping[str, ArrayLike]) -> bytearray:
    """Turn arrays by name into bytes, which `load_param_dict` reads.

    Args:
        params: an array for each name.
    """
    if not isinstance(params, Mapping):
        raise ArgumentError(
            f"expected a dict of arrays, not {type(params).__name__}",
            fix='pass an array for each name, as in {"weight": w}',
        )
    arrays = [x if isinstance(x, NDArray) else array(x) for x in params.values()]
    index = {"tex_params": FORMAT, "names": [*map(str, params)], "dtypes": [x.dtype for x in arrays]}
    np.savez(
        buffer := io.BytesIO(), *(x.numpy() for x in arrays), index=np.frombuffer(json.dumps(index).encode(), "uint8")
    )
    return bytearray(buffer.getbuffer())


def load_param_dict(param_bytes: bytes | bytearray) -> dict[str, NDArray]:
    """Read arrays by name, on the CPU.

    Args:
        param_bytes: what `save_param_dict` returned.
    """
    try:
        with np.load(io.BytesIO(param_bytes), allow_pickle=False) as archive:
            if archive.zip.testzip():  # NumPy may stop reading before a checksum is compared
                raise ValueError("they are damaged")
            index = json.loads(archive["index"].tobytes())
            if index["tex_params"] > FORMAT:
                raise ValueError(f"they have format {index['tex_params']}, from a later version of tex")
            entries = enumerate(zip(index["names"], index["dtypes"], strict=True))
            return {name: empty((x := archive[f"arr_{n}"]).shape, dtype).copyfrom(x) for n, (name, dtype) in entries}
    except (LookupError, TypeError, ValueError, OSError, EOFError, RuntimeError, BadZipFile, zlib.error) as error:
        what = "these bytes are not parameters that save_param_dict of tex wrote"
        raise ArgumentError(
            what,
            why=str(error),
            fix="save them again with tex.runtime.save_param_dict, and read the file as bytes",
            kind="bad-file",
        ) from None
