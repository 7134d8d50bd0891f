"""The arrays of one Minari episode, in each way that Minari stores them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from etude.core import tree
from etude.core.errors import DamagedError, first_line, require
from etude.data.lerobot import files
from etude.data.lerobot.files import FETCH_AGAIN
from etude.data.lerobot.tables import to_numbers
from etude.data.transitions import hdf5


def _with_tuples(layout: Any, prefix: str) -> Any:
    """A Tuple is stored as a Dict of its positions."""
    if not isinstance(layout, dict):
        return layout
    parts = {key: _with_tuples(part, prefix) for key, part in layout.items()}
    positions = [f"{prefix}{i}" for i in range(len(parts))]
    return tuple(map(parts.get, positions)) if parts and parts.keys() == set(positions) else parts


class Hdf5Episode:
    def __init__(self, file: Any, number: int) -> None:
        self._group = hdf5.child(file, f"episode_{number}")

    def names(self) -> list[str]:
        return hdf5.names(self._group)

    def layout(self) -> Any:
        return _with_tuples(hdf5.layout(self._group, "observations"), "_index_")

    def column(self, name: str) -> np.ndarray:
        return hdf5.rows(hdf5.array(self._group, name))

    def observations(self, part: tree.Path) -> np.ndarray:
        keys = [f"_index_{key}" if isinstance(key, int) else key for key in part]
        return self.column("/".join(["observations", *keys]))


class ArrowEpisode:
    """A table with a row for each observation, so the last action, reward and flags are padding."""

    def __init__(self, root: Path, form: str, number: int) -> None:
        self._folder, self._form = root / str(number), form
        self.files = sorted(self._folder.glob(f"part-*.{form}"), key=lambda f: (len(f.name), f))
        if not self.files:
            raise DamagedError(f"{self._folder / f'part-0.{form}'} is missing. {FETCH_AGAIN}")
        self._columns: dict[str, Any] = {}

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        arrow, dataset = require("pyarrow", "offline"), require("pyarrow.dataset", "offline")
        try:
            yield dataset.dataset([str(f.absolute()) for f in self.files], format=self._form)
        except (arrow.ArrowException, OSError) as error:
            with files.opened(self.files[0]):  # which knows a pointer or a broken link
                raise DamagedError(
                    f"{self._folder} can't be read ({first_line(error)}). {FETCH_AGAIN}"
                ) from None

    def _fields(self) -> dict[str, Any]:
        def inner(fields: Any) -> dict[str, Any]:
            return {f.name: inner(f.type) if is_struct(f.type) else f.type for f in fields}

        is_struct = require("pyarrow", "offline").types.is_struct
        with self._opened() as dataset:
            return inner(dataset.schema)

    def names(self) -> list[str]:
        return ["/".join(path) for path, _ in tree.walk(self._fields())]

    def layout(self) -> Any:
        fields = self._fields().get("observations")
        arrays = [self.observations(part) for part, _ in tree.walk(fields)]
        return _with_tuples(tree.fill(fields, arrays), "")

    def _read(self, name: str, *keys: str) -> np.ndarray:
        types, spelled = require("pyarrow", "offline").types, "/".join([name, *keys])
        if name not in self._columns:
            with self._opened() as dataset:
                if name in dataset.schema.names:
                    table = dataset.to_table([name], use_threads=False)
                    table.validate(full=True)
                    self._columns[name] = table.column(0).combine_chunks()
        cells: Any = self._columns.get(name)
        for key in keys:
            known = cells is not None and types.is_struct(cells.type)
            cells = cells.field(key) if known and cells.type.get_field_index(key) >= 0 else None
        if cells is None:
            raise DamagedError(f"{self._folder} has no '{spelled}'. {FETCH_AGAIN}")
        if types.is_binary(cells.type) and not cells.null_count:
            return cells.to_numpy(zero_copy_only=False)
        if (values := to_numbers(cells)) is None or not len(cells):
            raise DamagedError(
                f"{self._folder}: '{spelled}' does not hold as many numbers in each row as in the "
                f"others. {FETCH_AGAIN}"
            )
        return values.reshape(len(cells), -1) if hasattr(cells.type, "value_type") else values

    def column(self, name: str) -> np.ndarray:
        values = self._read(*name.split("/"))
        return values if name.startswith("infos/") else values[:-1]

    def observations(self, part: tree.Path) -> np.ndarray:
        return self._read("observations", *map(str, part))
