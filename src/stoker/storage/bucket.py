"""Reads a bucket of S3, Google Cloud Storage or Azure Blob Storage directly."""

from typing import Self

from pydantic import model_validator

from stoker.record import StorageTraits
from stoker.storage.remote import Access, Address, RemoteStorage

SCHEME_OF = {"s3": "s3", "gcs": "gs", "azure": "az"}
OBJECT_STORE_TRAITS = StorageTraits(advice_family="object")


class BucketAccess(Access):
    endpoint: Address | None = None
    anonymous: bool = False
    region: str | None = None  # S3
    profile: str | None = None  # S3
    account: str | None = None  # Azure


class ObjectStore(RemoteStorage, BucketAccess):
    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.url.startswith(f"{SCHEME_OF[self.kind]}://"):
            raise ValueError(f"the 'url' of kind {self.kind} is {SCHEME_OF[self.kind]}://BUCKET/PREFIX")
        for key, kind in {"region": "s3", "profile": "s3", "account": "azure"}.items():
            if getattr(self, key) and self.kind != kind:
                raise ValueError(f"'{key}' is for kind {kind} alone: leave it out")
        return self

    @property
    def traits(self) -> StorageTraits:
        return OBJECT_STORE_TRAITS
