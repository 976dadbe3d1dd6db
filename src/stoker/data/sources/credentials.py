"""Cloud credentials, from where the vendors' own tools keep them. obstore finds roles and identities itself.

They are found on the node that needs them, and never pass through a file, a pipe or a command line of ours.
"""

import configparser
import os
import re

from stoker.data.source import Place
from stoker.errors import SetupError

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
_SECRET_NAME = re.compile("SECRET|KEY|TOKEN|PASSW|SAS|CONNECTION_STRING", re.IGNORECASE)


def _section(variable: str, default_path: str, name: str) -> dict[str, str]:
    path = os.path.expanduser(os.environ.get(variable) or default_path)
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # its message would quote a line, which may be a key
        raise SetupError(f"{path} is not a file of [profiles] with 'key = value' lines: mend it") from None
    return dict(parser[name]) if name in parser else {}


def _from_environment(variables: dict[str, str]) -> dict[str, str]:
    """Of two variables for one thing, the later wins."""
    return {ours: os.environ[name] for name, ours in variables.items() if os.environ.get(name)}


def _aws(profile: str | None, anonymous: bool) -> dict[str, str]:
    """As for the AWS CLI, keys in the environment beat all but a profile that is asked for."""
    named = profile or os.environ.get("AWS_PROFILE")
    found = {
        **_section("AWS_CONFIG_FILE", "~/.aws/config", f"profile {named}" if named else "default"),
        **_section("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", named or "default"),
    }
    address = {name.removesuffix("_url"): found[name] for name in ("region", "endpoint_url") if name in found}
    address |= _from_environment(_AWS_ADDRESS)
    if anonymous:
        return address
    if os.environ.get("AWS_ACCESS_KEY_ID") and not profile:
        return address | _from_environment(AWS_KEYS)
    if named and "aws_access_key_id" not in found:
        raise SetupError(
            f"the AWS profile '{named}' has no keys in ~/.aws/credentials. If it uses single sign-on or a role, "
            'unset it and run `eval "$(aws configure export-credentials --format env --profile NAME)"`'
        )
    return address | {ours: found[name.lower()] for name, ours in AWS_KEYS.items() if name.lower() in found}


def _azure() -> dict[str, str]:
    pairs = (part.partition("=") for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    found = {_CONNECTION_KEYS[key]: value for key, _, value in pairs if key in _CONNECTION_KEYS}
    return found | _from_environment(_AZURE_VARIABLES)


def settings(place: Place) -> dict[str, str]:
    """The address and the keys of a bucket, by obstore's names. The site config has the last word."""
    options, names = place.options, {"endpoint": "endpoint", "anonymous": "skip_signature"}
    if place.scheme == "s3":
        found, names["region"] = _aws(options.get("profile"), "anonymous" in options), "region"
    elif place.scheme == "az":
        found, names["account"] = _azure(), "account_name"
    elif place.scheme == "gs":
        found, names["endpoint"] = {}, "base_url"
    else:
        return {}
    return found | {theirs: options[ours] for ours, theirs in names.items() if ours in options}


def redacted(text: str, environment: dict[str, str] | None = None) -> str:
    """For quoting another program's words: without the values of secret variables, or any URL's query."""
    for name, value in (environment or os.environ).items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, "***")
    return re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?]+)(?:\?\S+)?", r"\1\2", text)
