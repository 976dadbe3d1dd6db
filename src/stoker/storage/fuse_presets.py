"""Builds the command line of each FUSE daemon that Stoker knows. All of them stay in the foreground."""

import getpass
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stoker.cluster import commands
from stoker.data.source import Place
from stoker.data.sources import credentials
from stoker.data.sources.hadoop import Hadoop

FOR_EVER_S = 10_000_000  # a cache that expires within the job would make a later epoch read the store again


@dataclass(frozen=True)
class MountRequest:
    program: str
    source: Place
    mount: str
    cache: str
    cache_bytes: int | None  # None for no limit, and 0 for no cache

    @property
    def cached(self) -> bool:
        return self.cache_bytes != 0

    @property
    def cache_mib(self) -> int | None:
        return self.cache_bytes and max(1, self.cache_bytes >> 20)


@dataclass(frozen=True)
class Preset:
    program: str
    schemes: tuple[str, ...]
    arguments: Callable[[MountRequest, list[str]], list[str]]  # given the site's own options
    unsafe: str = "\n"  # characters that it would not take as part of a path
    whole_bucket: bool = False  # it cannot mount a prefix that holds nothing yet
    can_limit_cache: bool = True
    can_go_without_cache: bool = True


def _flags(flags: Mapping[str, object], prefix: str = "--") -> list[str]:
    return [
        f"{prefix}{name}" if value is True else f"{prefix}{name}={value}"
        for name, value in flags.items()
        if value
    ]


def _s3fs_version(program: str) -> tuple[int, ...]:
    found = re.search(r"V(\d+)\.(\d+)", commands.run([program, "--version"]))
    return tuple(map(int, found.groups())) if found else ()


def _s3fs(given: MountRequest, extra: list[str]) -> list[str]:
    source, known = given.source, credentials.settings(given.source)
    anonymous = "skip_signature" in known
    options = {
        "use_cache": given.cached and re.sub(r"[\\,]", r"\\\g<0>", given.cache),
        "url": known.get("endpoint"),
        "use_path_request_style": "endpoint" in known,
        "endpoint": known.get("region"),
        "public_bucket": anonymous and "1",
        "iam_role": not anonymous and "access_key_id" not in known and "auto",
        # Without this, folders that have no object of their own are invisible.
        "compat_dir": _s3fs_version(given.program) >= (1, 92),
        "stat_cache_expire": FOR_EVER_S,
    }
    return [
        source.authority,
        given.mount,
        "-f",
        *[word for option in _flags(options, "") for word in ("-o", option)],
        *extra,
    ]


def _rclone_backend(source: Place) -> tuple[str, dict[str, object]]:
    known = credentials.settings(source)
    signed = "skip_signature" not in known
    if source.scheme == "s3":
        provider = "Other" if "endpoint" in known else "AWS"
        address = {"endpoint": known.get("endpoint"), "region": known.get("region")}
        return "s3", {"provider": provider, "env-auth": signed, "no-check-bucket": True, **address}
    if source.scheme == "gs":
        endpoint = "base_url" in known and f"{known['base_url']}/storage/v1/"
        who = "env-auth" if signed else "anonymous"
        return "gcs", {who: True, "endpoint": endpoint, "no-check-bucket": True, "bucket-policy-only": True}
    if source.scheme == "az":
        by_identity = signed and not {"account_key", "sas_key"} & set(known)
        address = {"account": known.get("account_name"), "endpoint": known.get("endpoint")}
        return "azureblob", {"env-auth": by_identity, "no-check-container": True, **address}
    hadoop = Hadoop(source)
    kerberos = hadoop.settings.get("hadoop.security.authentication") == "kerberos"
    principal = hadoop.settings.get("dfs.namenode.kerberos.principal", "").partition("@")[0]
    return "hdfs", {
        "namenode": ",".join(hadoop.namenodes),
        "username": not kerberos and (os.environ.get("HADOOP_USER_NAME") or getpass.getuser()),
        "service-principal-name": kerberos and principal,
        "data-transfer-protection": kerberos and hadoop.settings.get("dfs.data.transfer.protection"),
    }


def _rclone(given: MountRequest, extra: list[str]) -> list[str]:
    source = given.source
    remote, access = source.url, ["--copy-links"]
    if source.scheme:
        backend, flags = _rclone_backend(source)
        bucket = "" if source.scheme == "hdfs" else source.authority
        remote, access = f":{backend}:{bucket}/{source.path}", _flags(flags, f"--{backend}-")
    caching = {
        "cache-dir": given.cache,
        "vfs-cache-mode": "full" if given.cached else "off",
        "vfs-cache-max-size": given.cache_mib and f"{given.cache_mib}M",
        "vfs-cache-max-age": f"{FOR_EVER_S}s",
        "dir-cache-time": f"{FOR_EVER_S}s",
    }
    return ["mount", remote, given.mount, "--config=/dev/null", *access, *_flags(caching), *extra]


def _gcsfuse(given: MountRequest, extra: list[str]) -> list[str]:
    known = credentials.settings(given.source)
    flags = {
        "foreground": True,
        "implicit-dirs": True,
        "only-dir": given.source.path,
        "custom-endpoint": known.get("base_url"),
        "anonymous-access": "skip_signature" in known,
        "metadata-cache-ttl-secs": -1,
        "cache-dir": given.cached and given.cache,
        "file-cache-max-size-mb": given.cached and (given.cache_mib or -1),
        "file-cache-cache-file-for-range-read": given.cached,
    }
    return [*_flags(flags), *extra, given.source.authority, given.mount]


def _blobfuse2(given: MountRequest, extra: list[str]) -> list[str]:
    flags = {
        "foreground": True,
        "container-name": given.source.authority,
        "subdirectory": given.source.path,
        "virtual-directory": True,
        "use-https": credentials.settings(given.source).get("endpoint", "").startswith("http:") and "false",
        "tmp-path": given.cache,
        "file-cache-timeout": FOR_EVER_S,
        "cache-size-mb": given.cache_mib,
    }
    return ["mount", given.mount, *_flags(flags), *extra]


def _alluxio(given: MountRequest, extra: list[str]) -> list[str]:
    return ["mount", "-n", *extra, given.mount, given.source.url]


def alluxio_environment(given: MountRequest) -> dict[str, str]:
    """Returns Alluxio's properties as an environment variable, which is the only way that its launcher takes them."""
    properties = {
        "file.writetype.default": "THROUGH",  # so that staging leaves nothing in the workers' caches
        "client.cache.enabled": given.cached and "true",
        "client.cache.dirs": given.cached and given.cache,
        "client.cache.size": given.cache_mib and f"{given.cache_mib}MB",
    }
    words = [os.environ.get("ALLUXIO_FUSE_JAVA_OPTS", ""), *_flags(properties, "-Dalluxio.user.")]
    return {"ALLUXIO_FUSE_JAVA_OPTS": " ".join(words).strip()}


def secret_environment(source: Place) -> dict[str, str]:
    """Returns the credentials that Stoker itself would use, under each daemon's names for them."""
    known = credentials.settings(source)
    names = {
        **credentials.AWS_KEYS,
        **{name.replace("_", ""): ours for name, ours in credentials.AWS_KEYS.items()},  # older s3fs
        "RCLONE_AZUREBLOB_KEY": "account_key",
        "AZURE_STORAGE_ACCESS_KEY": "account_key",
        "AZURE_STORAGE_SAS_TOKEN": "sas_key",
        "AZURE_STORAGE_ACCOUNT": "account_name",
        **({"AZURE_STORAGE_BLOB_ENDPOINT": "endpoint"} if source.scheme == "az" else {}),
    }
    found = {name: known[ours] for name, ours in names.items() if ours in known}
    if "sas_key" in known and "account_key" not in known:
        account = known.get("endpoint") or f"https://{known.get('account_name')}.blob.core.windows.net"
        found["RCLONE_AZUREBLOB_SAS_URL"] = f"{account.rstrip('/')}/?{known['sas_key'].lstrip('?')}"
    return found


PRESETS = {
    "s3fs": Preset("s3fs", ("s3",), _s3fs, whole_bucket=True, can_limit_cache=False),
    "rclone": Preset("rclone", ("s3", "gs", "az", "hdfs", ""), _rclone),
    "gcsfuse": Preset("gcsfuse", ("gs",), _gcsfuse),
    "blobfuse2": Preset("blobfuse2", ("az",), _blobfuse2, unsafe="$", can_go_without_cache=False),
    "alluxio": Preset("alluxio-fuse", (), _alluxio, unsafe=" \t\n*?[,"),
}
