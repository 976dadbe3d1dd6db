import pytest

from stoker.data.cache import Caches, Evidence, judge

LARGE = {"dataset_bytes": 100, "client_memory": 10}


@pytest.mark.parametrize(
    ("file_system", "evidence", "caches", "state"),
    [
        ("tmpfs", {"device_bytes": 100}, {}, "warm"),
        ("ext4", {"device_bytes": 95}, {}, "cold"),
        ("ext4", {"device_bytes": 50, **LARGE}, {"server_memory": 0}, "warm"),
        ("beegfs", {"server_disk_bytes": 100}, {}, "cold"),
        ("beegfs", {"server_disk_bytes": 10}, {}, "warm"),
        ("lustre", {"device_bytes": 100}, {}, "unknown"),
        ("lustre", LARGE, {}, "unknown"),
        ("lustre", LARGE, {"server_memory": 10}, "cold"),
        ("lustre", LARGE, {"server_memory": 11}, "unknown"),
        ("lustre", {**LARGE, "reread_bytes": 15}, {"server_memory": 10}, "cold"),
        ("lustre", {**LARGE, "reread_bytes": 100}, {"server_memory": 10}, "cold"),  # only a fifth of it fits
        ("lustre", {**LARGE, "reread_bytes": 9, "read_bytes": 30}, {"server_memory": 10}, "warm"),
        ("lustre", {**LARGE, "resident_share": 0.5}, {"server_memory": 10}, "warm"),
        ("lustre", {"reread_bytes": 100}, {"server_command": ["drop"]}, "cold"),
        ("zfs", {}, {"server_command": ["drop"]}, "unknown"),
        ("nfs4", {}, {"server_command": ["drop"]}, "cold"),
        ("nfs4", {"evicted": False}, {"server_command": ["drop"]}, "unknown"),
        ("nfs4", {"resident_share": 0.5}, {"server_command": ["drop"]}, "warm"),
        ("fuse.rclone", {"first_epoch": False, **LARGE}, {"on_nodes": True, "server_memory": 0}, "warm"),
        ("gpfs", {}, {"server_command": ["drop"], "node_commands": [["drop"]]}, "unknown"),
        ("gpfs", {"direct": True}, {"server_command": ["drop"]}, "cold"),
        (None, {}, {}, "unknown"),
    ],
)
def test_cold_needs_proof(file_system, evidence, caches, state):
    found = Evidence(**{"file_system": file_system, "read_bytes": 100, "device_bytes": 0, **evidence})
    assert judge(found, Caches(**caches))[0] == state


@pytest.mark.parametrize(
    ("caches", "words"),
    [
        ({"node_commands": [["drop"]]}, "the clients' caches were emptied"),
        ({"node_commands": [["drop"]], "keeps_locks": True}, "kept their metadata"),
        ({}, "kept their metadata"),
    ],
)
def test_the_evidence_claims_no_more_than_was_emptied(caches, words):
    assert words in judge(Evidence("lustre", 100, 0), Caches(server_command=["drop"], **caches))[1]
