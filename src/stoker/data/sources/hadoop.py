"""What a site's Hadoop config and its NameNode's web page say about an HDFS."""

import http.client
import json
import os
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

from stoker.data.source import Place
from stoker.errors import SetupError

T = TypeVar("T")

DEFAULT_PORT = 8020
WEB_TIMEOUT_S = 5


class Hadoop:
    def __init__(self, place: Place) -> None:
        home = os.environ.get("HADOOP_HOME")
        self.folder = (
            place.options.get("hadoop_config")
            or os.environ.get("HADOOP_CONF_DIR")
            or (f"{home}/etc/hadoop" if home else None)
        )
        self.settings = _settings(self.folder) if self.folder else {}
        self._web = place.options.get("web")
        default = Place(url=self.settings.get("fs.defaultFS", ""))
        self.service = place.authority or (default.authority if default.scheme == "hdfs" else "")
        if not self.service:
            raise SetupError(
                f"{place.url} names no NameNode: write hdfs://HOST:PORT/PATH, or give a 'hadoop_config' "
                "or HADOOP_CONF_DIR whose core-site.xml sets fs.defaultFS"
            )
        ids = self.settings.get(f"dfs.ha.namenodes.{self.service}", "").replace(",", " ").split()
        self._suffixes = [f".{self.service}.{name}" for name in ids]
        if not ids and ":" not in self.service:
            address = self.settings.get(f"dfs.namenode.rpc-address.{self.service}")
            self.service = address or f"{self.service}:{DEFAULT_PORT}"

    @property
    def namenodes(self) -> list[str]:
        """Each NameNode's HOST:PORT. A highly available name service has several."""
        keys = [f"dfs.namenode.rpc-address{suffix}" for suffix in self._suffixes]
        return [self.settings[key] for key in keys if key in self.settings] or [self.service]

    def datanodes(self) -> tuple[list[str], list[str]] | None:
        """Returns the live DataNodes and the dead ones."""
        return self._from_web(
            lambda info: (sorted(json.loads(info["LiveNodes"])), sorted(json.loads(info["DeadNodes"])))
        )

    def free_bytes(self) -> int | None:
        """Returns the room on the DataNodes' disks, which all copies of a file share."""
        return self._from_web(lambda info: int(info["Free"]))

    def _from_web(self, pick: Callable[[Any], T]) -> T | None:
        """Asks the NameNode's web page for what hdfs-native's client protocol does not tell."""
        keys = [f"dfs.namenode.http-address{suffix}" for suffix in self._suffixes or [""]]
        own_host = self.namenodes[0].rpartition(":")[0]
        stated = [f"http://{self.settings[key]}" for key in keys if key in self.settings]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for web in [self._web] if self._web else stated:
            url = f"{web.replace('0.0.0.0', own_host)}/jmx?qry=Hadoop:service=NameNode,name=NameNodeInfo"
            try:
                with direct.open(url, timeout=WEB_TIMEOUT_S) as reply:
                    return pick(json.load(reply)["beans"][0])
            except (OSError, ValueError, LookupError, http.client.HTTPException):
                continue
        return None


def _settings(folder: str) -> dict[str, str]:
    if not os.path.isdir(folder):
        raise SetupError(f"{folder} is not a folder here: point 'hadoop_config' or HADOOP_CONF_DIR at one")
    found = {}
    for path in filter(Path.exists, [Path(folder, "core-site.xml"), Path(folder, "hdfs-site.xml")]):
        try:
            for entry in ElementTree.parse(path).iter("property"):
                found[entry.findtext("name", "").strip()] = entry.findtext("value", "").strip()
        except ElementTree.ParseError as error:
            raise SetupError(f"{path} is not valid XML ({error}): fix it") from None
    return found
