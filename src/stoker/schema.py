"""What all schemas share: base models, quantities, and YAML errors that name the file and the key."""

import difflib
import itertools
import json
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticSerializationError, to_jsonable_python

from stoker import SHIPPED, units
from stoker.errors import SetupError

MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_VALUES = 50_000  # counted after YAML aliases are expanded
MAX_CONFIG_DEPTH = 20
_TOO_MANY = f"over the limit of {MAX_CONFIG_VALUES:,} values nested {MAX_CONFIG_DEPTH} deep"


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


Size = Annotated[int, BeforeValidator(units.parse_size, int | str)]
Rate = Annotated[float, Field(gt=0), BeforeValidator(units.parse_rate, float | str)]
Seconds = Annotated[float, BeforeValidator(units.parse_seconds, float | str)]
Whole = Annotated[int, BeforeValidator(units.parse_count, int | str)]
Count = Annotated[int, Field(ge=1), BeforeValidator(units.parse_count, int | str)]
# A list of words, or one string that is split into words. No shell ever sees it.
Command = Annotated[list[str], BeforeValidator(_words, list[str] | str)]


def choices(wrong: str, valid: Iterable[str]) -> str:
    """Returns the end of an error message about a name that does not exist."""
    names = list(valid)
    close = difflib.get_close_matches(wrong, names, n=1)
    return (f"did you mean '{close[0]}'? " if close else "") + f"Valid: {', '.join(names) or '(none)'}"


def _as_json(value: object) -> object:
    return str(value) if isinstance(value, Path) else to_jsonable_python(value)


class Frozen(BaseModel):
    """Data that Stoker writes. Keys that a later version added are ignored."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    def with_changes(self, **changes: object) -> Self:
        """Returns a copy with these fields changed. A misspelt field or a value of the wrong type is an error."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown))}")
        stated = {name: value for name, value in self if name in self.model_fields_set}
        return self.model_validate(stated | changes)

    # A path that is not UTF-8 holds lone surrogates. Python's own JSON carries those, and pydantic's does not.
    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        try:
            return super().model_dump_json(indent=indent, **options)
        except PydanticSerializationError:
            return json.dumps(self.model_dump(**options), indent=indent, default=_as_json)

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        try:
            return super().model_validate_json(json_data, **options)
        except ValidationError as error:
            if error.errors()[0]["type"] == "json_invalid":
                with suppress(json.JSONDecodeError, UnicodeError, RecursionError):
                    return cls.model_validate(json.loads(json_data))
            raise


class Config(Frozen):
    """Data that people type. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config["extra"] == "forbid":
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'; {choices(key, cls.model_fields)}")
        return data


M = TypeVar("M", bound=BaseModel)


_PROBLEMS = {
    "missing": "this key is required: add it",
    "greater_than": "{input} is too small: it must be above {gt:,}",
    "greater_than_equal": "{input} is too small: it must be at least {ge:,}",
    "less_than": "{input} is too large: it must be below {lt:,}",
    "less_than_equal": "{input} is over the limit of {le:,}",
    "literal_error": "cannot be '{input}': give {expected}",
    "bool_parsing": "cannot be '{input}': give true or false",
    "float_parsing": "cannot be '{input}': give a number",
    "int_parsing": "cannot be '{input}': give a whole number",
    "finite_number": "cannot be '{input}': give a number",
    "string_type": "expected one value, and not a list or further keys. Quote it if it has brackets or a colon",
    "list_type": "expected a list, such as [a, b]",
    **dict.fromkeys(
        ["dict_type", "model_type"], "expected lines of the form 'key: value', indented below it"
    ),
}


def problem_in_words(problem: ErrorDetails) -> str:
    if text := _PROBLEMS.get(problem["type"]):
        facts = {"input": problem["input"], **problem.get("ctx", {})}
        whole = {
            name: int(each)
            for name, each in facts.items()
            if isinstance(each, float) and each.is_integer() and abs(each) < 1e19
        }
        return text.format(**facts | whole)
    return problem["msg"].removeprefix("Value error, ")


def validate(model: type[M], data: object, where: str) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [
            [where, ".".join(map(str, problem["loc"])), problem_in_words(problem)]
            for problem in error.errors()[:10]
        ]
        raise SetupError("\n".join(": ".join(filter(None, parts)) for parts in problems)) from None


def _plain(node: yaml.Node, counter: Iterator[int], depth: int = 0) -> Any:
    """Converts YAML's nodes. Scalars stay text, so that the schema decides what 01:30:00, 1e3 or no mean."""
    if next(counter) > MAX_CONFIG_VALUES or depth > MAX_CONFIG_DEPTH:
        raise ValueError(_TOO_MANY)
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, counter, depth + 1) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, value in node.value:
        if str(key.value) in mapping:
            raise ValueError(f"line {key.start_mark.line + 1}: the key '{key.value}' is repeated")
        mapping[str(key.value)] = _plain(value, counter, depth + 1)
    merged = mapping.pop("<<", {})
    if not isinstance(merged, dict):
        raise ValueError("'<<' takes one mapping")
    return {key: value for key, value in {**merged, **mapping}.items() if value is not None}


def find_job_file(kind: str, name: str) -> Path:
    """Returns the file of a plan or a contract, given that or its name in jobs/KINDs."""
    folders = (SHIPPED / "jobs" / f"{kind}s", Path("jobs", f"{kind}s"))
    known = {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}
    path = Path(name) if Path(name).is_file() else known.get(name)
    if not path:
        raise SetupError(
            f"no {kind} '{name}' (give a file, or a name in jobs/{kind}s/); {choices(name, known)}"
        )
    return path


def _require_small(content: bytes) -> None:
    """Counts with libyaml, since the parser in Python, whose errors are clearer, takes many seconds for a megabyte."""
    values = depth = 0
    with suppress(yaml.YAMLError):
        for event in yaml.parse(content, yaml.CSafeLoader):
            values += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if values > 2 * MAX_CONFIG_VALUES or depth > MAX_CONFIG_DEPTH + 1:  # keys are counted too
                raise ValueError(_TOO_MANY)


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the file's keys, less those with no value."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise ValueError("over the limit of 1 MiB for a config file")
        _require_small(content)
        node = yaml.compose(content, yaml.SafeLoader)
        if not isinstance(node, yaml.MappingNode):
            raise ValueError("expected lines of the form 'key: value'")
        return dict(_plain(node, itertools.count()))
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        problem = (
            "a tab, which YAML forbids here: use spaces" if "'\\t'" in str(error.problem) else error.problem
        )
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SetupError(f"{path}: line {line}: {problem}") from None
    except yaml.YAMLError:
        raise SetupError(f"{path}: not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: {error}") from None
