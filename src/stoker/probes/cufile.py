"""Keeps cuFile from falling back to a bounce buffer unnoticed."""

import json
import os
import re
from pathlib import Path

from stoker.errors import SetupError

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def environment(scratch: Path, allow_fallback: bool) -> dict[str, str]:
    """Returns an environment with the site's cuFile settings, and the counters logged in `scratch`."""
    site_file = Path(os.environ.get("CUFILE_ENV_PATH_JSON", "/etc/cufile.json"))
    try:
        text = site_file.read_text() if site_file.exists() else "{}"
        config = json.loads(_STRING_OR_COMMENT.sub(lambda match: match[1] or "", text))
    except ValueError as error:
        raise SetupError(f"cannot read {site_file}: {error}") from None
    config["logging"] = {"dir": str(scratch), "level": "INFO"}
    config.setdefault("profile", {})["cufile_stats"] = 3
    config.setdefault("properties", {}).update(allow_compat_mode=allow_fallback, force_compat_mode=False)
    (scratch / "cufile.json").write_text(json.dumps(config))
    return {
        **os.environ,
        "CUFILE_ENV_PATH_JSON": str(scratch / "cufile.json"),
        "CUFILE_LOGFILE_PATH": str(scratch / "cufile.log"),
        "CUFILE_LOGGING_LEVEL": "INFO",
        "CUFILE_ALLOW_COMPAT_MODE": str(allow_fallback).lower(),
        "CUFILE_FORCE_COMPAT_MODE": "false",
        "KVIKIO_COMPAT_MODE": "OFF",  # KvikIO has a fallback of its own, which cuFile never sees
    }


def fallback_in(scratch: Path) -> str | None:
    """Returns the log's evidence of a fallback. Settings such as posix_gds_min_kb cause one even if it is forbidden."""
    log = "".join(file.read_text(errors="replace") for file in scratch.glob("cufile*.log"))
    if bounced := sum(map(int, re.findall(r"Read: bw=[^:\n]*? posix=(\d+)", log))):
        return f"cuFile counted {bounced:,} reads that went through the host"
    return "cuFile's log says that it ran in compatible mode" if "running in compatible mode" in log else None
