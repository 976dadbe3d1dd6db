"""Reads a contract's file."""

from typing import Annotated, Self, get_args

import yaml
from pydantic import Field, model_validator

from stoker.contract_result import RequirementKind
from stoker.schema import Config, find_job_file, read_yaml, validate
from stoker.workflows.contract.base import Requirement
from stoker.workflows.contract.checkpoints import Checkpoint
from stoker.workflows.contract.mix import Mix
from stoker.workflows.contract.raw_rates import Files, Write
from stoker.workflows.contract.training import Training

MAX_REQUIREMENTS = 100
KINDS: tuple[RequirementKind, ...] = get_args(RequirementKind)
Name = Annotated[str, Field(min_length=1, max_length=200)]


class Entry(Config):
    """Has one kind of requirement."""

    name: Name | None = None
    train: Training | None = None
    checkpoint: Checkpoint | None = None
    files: Files | None = None
    write: Write | None = None
    mix: Mix | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if sum(bool(getattr(self, kind)) for kind in KINDS) != 1:
            raise ValueError(
                f"give exactly one of {', '.join(KINDS)}. Start each requirement with a dash, and put those that "
                "run at the same time under 'mix'"
            )
        return self

    @property
    def kind(self) -> RequirementKind:
        return next(kind for kind in KINDS if getattr(self, kind))

    @property
    def requirement(self) -> Requirement:
        found: Requirement = getattr(self, self.kind)
        return found


class Contract(Config):
    name: Name = "contract"  # by default the file's name
    storage: str | None = None  # of the site config; --storage overrides it
    folder: str | None = None  # a folder or a URL, in place of a storage
    gpu: str | None = None
    allow_unknown_cache: bool = False
    requirements: Annotated[list[Entry], Field(min_length=1, max_length=MAX_REQUIREMENTS)]


def load_contract(name: str) -> tuple[Contract, str]:
    """Returns the contract, and its text less the comments."""
    path = find_job_file("contract", name)
    contract = validate(Contract, {"name": path.stem, **read_yaml(path)}, name)
    nodes = yaml.compose_all(path.read_bytes(), yaml.SafeLoader)
    return contract, yaml.serialize_all(nodes, allow_unicode=True, width=110)
