"""The one lifecycle, over every kind. BeeOND needs Slurm, and has its own file."""

import shutil

import pytest

from stoker.data.manifest import Recipe
from stoker.site import load_site
from stoker.storage import KINDS as REGISTERED
from stoker.storage import storages
from stoker.workload import load_workload
from tests.storage.rig import FILES, KINDS, SAMPLES, contents
from tests.support import ROOT
from tests.support.catalogs import made


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_job_stages_reads_writes_and_leaves_nothing(rig, kind):
    KINDS[kind](rig).check()

    record = rig.run(epochs=2, checkpoint_size="1MB", checkpoint_every=50)

    assert [(epoch.samples, epoch.bytes) for epoch in record.quiet.epochs] == [(SAMPLES, rig.bytes)] * 2
    assert record.measurement.samples == 2 * SAMPLES
    assert [checkpoint.bytes for checkpoint in record.measurement.checkpoints] == [1_000_000]
    staging, storage = record.staging, record.storage
    assert (staging.files, staging.bytes, staging.verified) == (FILES, rig.bytes, "checksum")
    assert (staging.retries, record.measurement.reads.retries) == (0, 0)
    assert (storage.kind, storage.caches_locally) == (rig.storage["kind"], rig.storage["kind"] == "fuse")
    if storage.kind == "fuse":
        assert storage.mount.type.startswith("fuse")
        assert [epoch.cache for epoch in record.quiet.epochs] == ["unknown", "warm"]
        assert [epoch.cache for epoch in record.measurement.epochs] == ["warm", "warm"]
    rig.assert_clean()


@pytest.mark.parametrize(
    ("kind", "workload"),
    [
        *((kind, "llm_tokens") for kind in ("s3", "hdfs", "local")),
        *(("s3", workload) for workload in ("resnet50_webdataset", "flux", "hdf5")),
    ],
)
def test_todays_formats_are_staged_and_read_by_three_ranks(rig, kind, workload):
    shutil.rmtree(rig.data / "train")
    made(
        rig.data,
        Recipe(format=load_workload(workload).format, files=2, samples_per_file=20, sample_bytes=8192),
    )
    rig.original = contents(rig.data)
    record = KINDS[kind](rig).run(workload=workload, ranks=3, epochs=2, read_threads=2)
    assert [epoch.samples for epoch in record.measurement.epochs] == [40, 40]
    assert (record.staging.files, record.dataset.ignored_files) == (len(rig.original), 0)
    rig.assert_clean()


def test_the_example_sites_show_every_kind():
    sites = [load_site(str(path)) for path in (ROOT / "site-configs").glob("*.yaml")]
    assert {storage.kind for site in sites for storage in storages(site).values()} == set(REGISTERED)
