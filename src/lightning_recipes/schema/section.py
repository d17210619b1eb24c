"""The base of every config section, its special value types, and errors in the user's words."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from lightning_recipes.base.errors import RecipeError, nearest
from lightning_recipes.base.paths import absolute

DEMO_PREFIX = "demo:"
IS_PATH, IS_LITERAL, STRETCHES = "is a path", "is taken as typed", "stretches with the length"


def _path_text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError("should be a path (in a YAML file, put it in quotes)")
    return value if isinstance(value, str) and value.startswith(DEMO_PREFIX) else str(absolute(value))


PathText = Annotated[str, BeforeValidator(_path_text), IS_PATH]
"""A path: taken from the command line letter for letter, and stored as absolute text."""

Duration = Annotated[float, Field(ge=0), STRETCHES]
"""A span in the unit of the run's length (epochs or steps), which scales when the length is changed."""

Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A group of keys. Each field's docstring is the key's documentation."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_assignment=True,
        defer_build=True,
    )

    shared_keys: ClassVar[tuple[str, ...] | None] = None
    """Where `name` or `_target_` picks a component: the keys that are kept when another is chosen."""

    @classmethod
    def keys_kept_on_override(cls, base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of `base` that `layer` keeps: it drops the old component's arguments when it chooses another."""
        chosen = any(layer.get(key) not in (None, base.get(key)) for key in ("name", "_target_"))
        if cls.shared_keys is None or not chosen:
            return base
        unnamed = {"name": None} if "name" in cls.model_fields else {}
        return unnamed | {key: base[key] for key in cls.shared_keys if key in base}

    @classmethod
    def yield_to(cls, base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
        """The released name of `keys_kept_on_override`. The merge calls it, so a subclass may override either."""
        return cls.keys_kept_on_override(base, layer)


class Replaceable(Section):
    """A section whose `_target_` may name a class of the user's. Only then may it hold other keys: its arguments."""

    model_config = ConfigDict(extra="allow")

    target: str | None = Field(default=None, alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _arguments_need_a_target(self) -> "Replaceable":
        if self.model_extra and not self.target:
            unknown: Any = [{"type": "extra_forbidden", "loc": (k,), "input": v} for k, v in self.model_extra.items()]
            raise ValidationError.from_exception_data(type(self).__name__, unknown)
        return self


S = TypeVar("S", bound=Section)


def fields(schema: type[Section] | None) -> dict[str, FieldInfo]:
    """A section's fields under the names that users type."""
    return {field.alias or name: field for name, field in schema.model_fields.items()} if schema else {}


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def is_marked(field: FieldInfo | None, mark: str) -> bool:
    return field is not None and any(part is mark for part in (*field.metadata, *_parts(field.annotation)))


def section_of(field: FieldInfo | None) -> type[Section] | None:
    """The section that a field holds, also where it is optional."""
    options: tuple[Any, ...] = (field.annotation, *get_args(field.annotation)) if field else ()
    return next((part for part in options if type(part) is type(Section) and issubclass(part, Section)), None)


def all_keys(schema: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    """Every dotted key of a schema, the sections' own included."""
    keys = {}
    for name, field in fields(schema).items():
        keys[prefix + name] = field
        if inner := section_of(field):
            keys.update(all_keys(inner, f"{prefix}{name}."))
    return keys


def checked(schema: type[S], values: S | Mapping[str, Any] | None, prefix: str = "") -> S:
    """Build a section from plain values, or raise one error that lists all that is wrong."""
    if isinstance(values, schema):
        return values
    try:
        return schema.model_validate({} if values is None else values)
    except ValidationError as error:
        raise RecipeError("\n".join(_complaints(error, schema, values, prefix))) from None


def _complaints(error: ValidationError, schema: type[Section], values: Any, prefix: str) -> Iterator[str]:
    wishes: dict[str, tuple[Any, list[str]]] = {}
    for item in error.errors():
        # A location also holds the names of a union's members, which are not keys.
        path, value = [], values
        for part in item["loc"]:
            if isinstance(value, Mapping) and part in value:
                path.append(str(part))
                value = value[part]
        if item["type"] == "extra_forbidden":
            while isinstance(value, Mapping) and len(value) == 1:
                ((inner, value),) = value.items()
                path.append(str(inner))
            key = prefix + ".".join(path)
            yield f"Unknown key {key}.{_suggestion(key, list(all_keys(schema, prefix)))}"
        elif item["type"] == "missing":
            yield f"{prefix}{'.'.join(map(str, item['loc']))} is required."
        elif item["type"] == "value_error" and isinstance(value, Mapping):
            yield item["msg"].removeprefix("Value error, ")
        else:
            wish = "should be a group of keys" if item["type"] == "model_type" else item["msg"]
            wish = wish.removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
            wishes.setdefault(prefix + ".".join(path), (value, []))[1].append(wish)
    for key, (value, wanted) in wishes.items():
        yield f"Bad value {key}={value!r}: it {', or '.join(dict.fromkeys(wanted))}."


def _suggestion(key: str, known: list[str]) -> str:
    misplaced = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return nearest(key, misplaced) or nearest(key, known) or "".join(f" Did you mean {k}?" for k in misplaced[:1])
