"""Frozen, validated settings, and the registries that find them by name.

Models, priors, likelihoods and methods share one schema. As plain data, each is its name
(``"nuts"``) or a mapping of its name and options (``{"name": "nuts", "chains": 2}``).
"""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Generic, Literal, TypeVar, cast, dataclass_transform

import pydantic

T = TypeVar("T")

Auto = Literal["auto"]
Count = Annotated[int, pydantic.Field(ge=1)]
CountOrZero = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(gt=0, lt=1)]

_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(dataclasses.field,)
)
def settings(cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass whose bad options raise a short ValueError."""
    made: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=_CONFIG)
    validating_init = made.__init__

    @functools.wraps(validating_init)
    def init(self: T, *args: object, **options: object) -> None:
        try:
            validating_init(self, *args, **options)
        except pydantic.ValidationError as error:
            raise ValueError(_explain(made, error)) from None

    # The validators in the annotations would bury the options in `help`.
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(made).parameters.values()]
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(init)["__signature__"] = inspect.Signature([own, *plain])
    made.__init__, made.__signature__ = init, inspect.Signature(plain)
    return made


def _explain(cls: Any, error: pydantic.ValidationError) -> str:
    names = [field.name for field in dataclasses.fields(cls)]
    problems = error.errors()
    first = problems[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    where = first["loc"][0]
    if first["type"] == "unexpected_keyword_argument":
        return unknown(f"{cls.__name__} option", where, names)
    if first["type"] == "unexpected_positional_argument":
        return f"{cls.__name__} got {first['input']!r} by position; name the option instead."
    option = names[where] if isinstance(where, int) else where
    if first["type"] == "missing":
        return f"{cls.__name__} needs the option {option!r}."
    # A union reports one problem for each of its members.
    expected = dict.fromkeys(
        problem["msg"].removeprefix("Input should be ")
        for problem in problems
        if problem["loc"][0] == where
    )
    return f"{cls.__name__} got {option}={first['input']!r}; expected {', or '.join(expected)}."


def known(value: T | Auto) -> T:
    """Return an option that has been resolved, under a type that says so."""
    assert value != "auto"
    return cast(T, value)


def unknown(kind: str, name: object, known: Iterable[object]) -> str:
    """Write the message for a name that is not among `known`, with the nearest match."""
    choices = [str(choice) for choice in known]
    near = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or 'nothing'}."


@dataclasses.dataclass(frozen=True)
class Registry(Generic[T]):
    """A registry maps snake-case names to the settings classes of one `kind`."""

    kind: str
    base: Any
    classes: Mapping[str, type[T]]

    def parse(self, value: Any) -> T:
        """Build settings from an instance, a name, or a mapping of a name and options."""
        if isinstance(value, str):
            value = {"name": value}
        if isinstance(value, Mapping):
            options = dict(value)
            name = options.pop("name", None)
            if not isinstance(name, str) or name.lower() not in self.classes:
                raise ValueError(unknown(self.kind, name, self.classes))
            return self.classes[name.lower()](**options)
        if isinstance(value, type):
            raise ValueError(f"Got the class {value.__name__}; pass {value.__name__}() instead.")
        if not isinstance(value, self.base):
            raise ValueError(
                f"Got {value!r} as a {self.kind}; expected {self.kind} settings or one of the "
                f"names {', '.join(self.classes)}."
            )
        return value

    def name_of(self, value: T) -> str:
        """Return the registered name of `value`'s class, or else the class's own."""
        names = {cls: name for name, cls in self.classes.items()}
        return names.get(type(value), type(value).__name__)
