"""A holder shows one mutable object as a dict that can be read, compared and restored."""

from __future__ import annotations

import collections
import operator
import pickle
from types import FunctionType
from typing import Any

import numpy as np

from nvdsl.language.core import kinds
from nvdsl.language.core.pytrees import same

Contents = dict[Any, Any]

#: What a variable or an attribute holds when it holds nothing.
UNSET: Any = object()


class Holder:
    can_be_written = False

    def __init__(self, owner: Any, label: str) -> None:
        self.owner, self.label = owner, label

    def read(self) -> Contents:
        return dict(self.owner)

    def write(self, contents: Contents) -> None:
        raise NotImplementedError

    def parts(self) -> list[Any]:
        return list(self.read().values())

    def holds(self, contents: Contents) -> bool:
        now = self.read()
        return (
            len(now) == len(contents)
            and all(map(same, now.values(), contents.values()))
            and all(map(same, now, contents))
        )


class PrintOptionsHolder(Holder):
    """Those of NumPy's that decide which elements of a matrix a print sends."""

    def read(self) -> Contents:
        options = np.get_printoptions()
        return {"threshold": options["threshold"], "edgeitems": options["edgeitems"]}


class CellHolder(Holder):
    can_be_written = True

    def read(self) -> Contents:
        try:
            return {None: self.owner.cell_contents}
        except ValueError:
            return {}

    def write(self, contents: Contents) -> None:
        self.owner.cell_contents = contents.get(None)
        if not contents:
            del self.owner.cell_contents

    def holds(self, contents: Contents) -> bool:
        try:
            return same(self.owner.cell_contents, contents.get(None, UNSET))
        except ValueError:
            return not contents


class _DictHolder(Holder):
    """Bypasses methods that a subclass overrides, as every holder does."""

    can_be_written = True

    def __init__(self, owner: Any, label: str) -> None:
        super().__init__(owner, label)
        is_ordered = isinstance(owner, collections.OrderedDict)
        self._kind: Any = collections.OrderedDict if is_ordered else dict

    def read(self) -> Contents:
        return dict(self._kind.items(self.owner))

    def write(self, contents: Contents) -> None:
        self._kind.clear(self.owner)
        for key, value in contents.items():
            self._kind.__setitem__(self.owner, key, value)

    def parts(self) -> list[Any]:
        contents = self.read()
        is_default = isinstance(self.owner, collections.defaultdict)
        return [*contents, *contents.values(), self.owner.default_factory if is_default else None]


class _ListHolder(Holder):
    can_be_written = True

    def read(self) -> Contents:
        return dict(enumerate(list.__iter__(self.owner)))

    def write(self, contents: Contents) -> None:
        list.__setitem__(self.owner, slice(None), contents.values())


class _ItemsHolder(Holder):
    """A set or a deque."""

    def read(self) -> Contents:
        return dict(enumerate(self.owner))


class ArrayHolder(Holder):
    def read(self) -> Contents:
        array = np.asarray(self.owner)
        return {"bytes": array.tobytes(), "dtype": array.dtype, **dict(enumerate(array.shape))}


class AttributesHolder(Holder):
    """The attributes of an instance or of a function."""

    can_be_written = True
    _set: Any = staticmethod(object.__setattr__)
    _delete: Any = staticmethod(object.__delattr__)

    def read(self) -> Contents:
        owner = self.owner
        names = ("__defaults__", "__code__") if type(owner) is FunctionType else ("__class__",)
        return kinds.attributes_of(owner) | {n: object.__getattribute__(owner, n) for n in names}

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            self._delete(self.owner, name)
        for name, value in contents.items():
            if now.get(name, UNSET) is not value:
                self._set(self.owner, name, value)

    def holds(self, contents: Contents) -> bool:
        now = self.read()
        return now.keys() == contents.keys() and all(same(now[k], contents[k]) for k in now)


class ClassHolder(AttributesHolder):
    _set = staticmethod(type.__setattr__)
    _delete = staticmethod(type.__delattr__)

    def read(self) -> Contents:
        # ABCMeta, Enum, pickle and lazy annotations keep entries of their own, which come and go.
        return {
            name: member
            for name, member in vars(self.owner).items()
            if not name.startswith(("_abc_", "__slotnames__", "_value2member_", "__annotat"))
            and name not in ("__dataclass_fields__", "__dataclass_params__", "__orig_bases__")
        }


class PublicAttributesHolder(AttributesHolder):
    """The attributes that the user has set on an @nv.func."""

    def read(self) -> Contents:
        return {name: value for name, value in vars(self.owner).items() if name[0] != "_"}


class NamesHolder(Holder):
    """Some keys of a dict, or of the namespace of a module, a class or an instance."""

    def __init__(self, owner: Any, label: str) -> None:
        super().__init__(owner, label)
        self.names: set[Any] = set()

    def get(self, name: Any) -> Any:
        return self.owner.get(name, UNSET)

    def watch(self, name: Any) -> Any:
        self.names.add(name)
        return self.get(name)

    def read(self) -> Contents:
        return {name: self.get(name) for name in self.names}

    def holds(self, contents: Contents) -> bool:
        return all(same(self.get(name), value) for name, value in contents.items())


class FieldsHolder(NamesHolder):
    """Attributes that are in no `__dict__`: slots, `__class__`, a function's code."""

    def get(self, name: Any) -> Any:
        try:
            return object.__getattribute__(self.owner, name)
        except AttributeError:
            return UNSET


class PathsHolder(NamesHolder):
    """The values of some dotted names on a library's object, which may be computed."""

    def get(self, name: Any) -> Any:
        try:
            value = operator.attrgetter(name.removesuffix("()"))(self.owner)
            value = value() if name.endswith("()") else value
        except Exception:  # If the trace gets that far, it reports this itself.
            return UNSET
        if type(value) in kinds.ATOMS:
            return value
        # Each read may give a new but equal object, so compare its text.
        return repr(value) if kinds.is_value(value) else UNSET


class CacheHolder(Holder):
    """A function's cache may grow, but once cleared it may give other results."""

    def __init__(self, owner: Any, label: str) -> None:
        super().__init__(owner, label)
        self._table, self.limit = kinds.table_of(owner), owner.cache_info().maxsize

    def read(self) -> Contents:
        return dict(self._table)

    def holds(self, contents: Contents) -> bool:
        get, is_full = self._table.get, len(self._table) == self.limit
        # A full cache drops entries of its own accord.
        return all(same(get(key, old if is_full else UNSET), old) for key, old in contents.items())


class GeneratorHolder(Holder):
    """The generator state of `random` or of `numpy.random`."""

    def read(self) -> Contents:
        get = getattr(self.owner, "getstate", None) or self.owner.get_state
        return {"state": pickle.dumps(get())}


def items_holder(value: Any, label: str) -> Holder | None:
    if isinstance(value, list):
        return _ListHolder(value, label)
    if isinstance(value, dict):
        return _DictHolder(value, label)
    if isinstance(value, set | collections.deque):
        return _ItemsHolder(value, label)
    if isinstance(value, bytearray) or (type(value) is np.ndarray and not value.dtype.hasobject):
        return ArrayHolder(value, label)
    return None
