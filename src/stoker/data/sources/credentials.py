"""Finds cloud credentials where the vendors' own tools keep them. obstore finds a node's role or identity.

Each node finds its own, so Stoker never writes them to a file or a command line, or sends them to another node.
"""

import os
import re

from stoker.data import watchdog
from stoker.data.source import Place
from stoker.errors import SetupError

PROCESS_TIMEOUT_S = 60
REMEDY = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the nodes a role",
    "gs": "set GOOGLE_APPLICATION_CREDENTIALS, or give the nodes a service account",
    "az": "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, or give the nodes a managed identity",
}
AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "access_key_id",
    "AWS_SECRET_ACCESS_KEY": "secret_access_key",
    "AWS_SESSION_TOKEN": "session_token",
}
_AWS_ADDRESS = {
    "AWS_DEFAULT_REGION": "region",
    "AWS_REGION": "region",
    "AWS_ENDPOINT": "endpoint",
    "AWS_ENDPOINT_URL": "endpoint",
    "AWS_ENDPOINT_URL_S3": "endpoint",
}
_CONNECTION_KEYS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
_AZURE_VARIABLES = {
    "AZURE_STORAGE_ACCOUNT": "account_name",
    "AZURE_STORAGE_ACCOUNT_NAME": "account_name",
    "AZURE_STORAGE_KEY": "account_key",
    "AZURE_STORAGE_ACCESS_KEY": "account_key",
    "AZURE_STORAGE_ACCOUNT_KEY": "account_key",
    "AZURE_STORAGE_SAS_TOKEN": "sas_key",
}
_STRAYS = {
    "\r": "a carriage return, as a file with Windows line endings leaves",
    "\n": "a line break",
    " ": "a space",
}
_SECRET_NAME = re.compile("SECRET|KEY|TOKEN|PASSW|SAS|CONNECTION_STRING", re.IGNORECASE)


def _sections(variable: str, default_path: str) -> dict[str, dict[str, str]]:
    from botocore import configloader, exceptions

    path = os.path.expanduser(os.environ.get(variable) or default_path)
    try:
        return dict(configloader.raw_config_parse(path, parse_subsections=False))
    except exceptions.ConfigNotFound:
        return {}
    except exceptions.ConfigParseError:  # its cause quotes a line, which may hold a key
        raise SetupError(
            f"{path} is not a file of [profiles] with 'key = value' lines. "
            "Fix it: the AWS tools also refuse a repeated profile or key, and a byte order mark"
        ) from None


def _profile(name: str) -> dict[str, str]:
    """Reads the profile's files alone. A botocore session would go on to ask the node's metadata service."""
    from botocore.configloader import build_profile_map

    configured = build_profile_map(_sections("AWS_CONFIG_FILE", "~/.aws/config"))["profiles"]
    secret = _sections("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    return {**configured.get(name, {}), **secret.get(name, {})}


def _keys_from_process(name: str, profile: dict[str, str]) -> dict[str, str]:
    from botocore.credentials import ProcessProvider

    provider = ProcessProvider(name, lambda: {"profiles": {name: profile}})
    try:
        keys = watchdog.started(lambda: provider.load().get_frozen_credentials()).result(PROCESS_TIMEOUT_S)
    except Exception:  # botocore passes on errors of many types, and they quote the program's output
        raise SetupError(
            f"the credential_process of the AWS profile '{name}' failed, or gave no keys in "
            f"{PROCESS_TIMEOUT_S} s. Run it by hand on this node to see why"
        ) from None
    found = zip(AWS_KEYS.values(), [keys.access_key, keys.secret_key, keys.token], strict=True)
    return {ours: value for ours, value in found if value}


def _checked(setting: str, value: str, where: str) -> str:
    """Refuses what would make obstore panic, without quoting it. An endpoint loses its user and password."""
    if stray := re.search(r"[^!-~]", value):
        what = _STRAYS.get(stray[0], "a character that is not printable ASCII")
        raise SetupError(f"{where} holds {what}: remove it")
    if setting != "endpoint":
        return value
    if not (
        address := re.fullmatch(
            r"(https?://)(?:.*@)?((?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?(?:/[^?#]*)?)", value, re.IGNORECASE
        )
    ):
        raise SetupError(f"{where} is not a server's address: write it as https://HOST or http://HOST:PORT")
    return address[1].lower() + address[2]


def _from_environment(variables: dict[str, str]) -> dict[str, str]:
    """Returns the variables that are set, by obstore's names. Of two for one name, the later wins."""
    return {
        ours: _checked(ours, os.environ[name], name)
        for name, ours in variables.items()
        if os.environ.get(name)
    }


def _aws(profile: str | None, anonymous: bool) -> dict[str, str]:
    """Follows the AWS CLI: keys in the environment beat any profile but one that the storage names."""
    named = profile or os.environ.get("AWS_PROFILE")
    found = _profile(named or "default")
    address = {
        name.removesuffix("_url"): found[name] for name in ("region", "endpoint_url") if found.get(name)
    }
    address |= _from_environment(_AWS_ADDRESS)
    if anonymous:
        return address
    if os.environ.get("AWS_ACCESS_KEY_ID") and not profile:
        return address | _from_environment(AWS_KEYS)
    if "aws_access_key_id" not in found and "credential_process" in found:
        return address | _keys_from_process(named or "default", found)
    if named and "aws_access_key_id" not in found:
        raise SetupError(
            f"the AWS profile '{named}' has no keys in ~/.aws/credentials. If it uses single sign-on or a role, "
            'unset it and run `eval "$(aws configure export-credentials --format env --profile NAME)"`'
        )
    return address | {ours: found[name.lower()] for name, ours in AWS_KEYS.items() if name.lower() in found}


def _azure() -> dict[str, str]:
    pairs = (part.partition("=") for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    found = {_CONNECTION_KEYS[key]: value for key, _, value in pairs if key in _CONNECTION_KEYS}
    found = {ours: _checked(ours, value, "AZURE_STORAGE_CONNECTION_STRING") for ours, value in found.items()}
    return found | _from_environment(_AZURE_VARIABLES)


def settings(place: Place) -> dict[str, str]:
    """Returns a bucket's address and keys, by obstore's names. The site config overrides the rest."""
    options, names = place.options, {"endpoint": "endpoint", "anonymous": "skip_signature"}
    if place.scheme == "s3":
        found, names["region"] = _aws(options.get("profile"), "anonymous" in options), "region"
    elif place.scheme == "az":
        found, names["account"] = _azure(), "account_name"
    elif place.scheme == "gs":
        found, names["endpoint"] = {}, "base_url"
    else:
        return {}
    found |= {theirs: options[ours] for ours, theirs in names.items() if ours in options}
    where = "the {} that the site config or the AWS profile gives for {}"
    return {name: _checked(name, value, where.format(name, place.url)) for name, value in found.items()}


def redacted(text: str, environment: dict[str, str] | None = None) -> str:
    """Removes the values of secret variables, and any URL's user and query, from another program's output."""
    for name, value in (environment or os.environ).items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, "***")
    return re.sub(r"(https?://)(?:[^\s?]*@)?([^\s?]+)(?:\?\S+)?", r"\1\2", text)
