"""Mild faults behind a server with a cache, and fixes. `benchmarks.diagnosis` draws such worlds at random."""

import pytest

from benchmarks.worlds import DISK_BYTES, World, built
from stoker.data.cache import evict
from stoker_analysis.diagnosis import diagnose
from tests.support import report, run, stoker
from tests.support.disk import loop_disk
from tests.support.slowfs import cached_server, slow_mount


@pytest.fixture(scope="module")
def large_disk():
    with loop_disk(DISK_BYTES) as made:
        yield made


@pytest.mark.parametrize(("cause", "busy"), [("bandwidth", 0.75), ("iops", 0.75)])
def test_a_mild_limit_is_named_behind_a_server_with_a_cache(large_disk, cause, busy):
    with built(World((cause,), busy, server=True, bytes_per_s=30e6), large_disk) as here:
        record = here.run()
    assert diagnose(record).limit == cause, record.experiments
    assert not any(each.reread for each in record.experiments)


def test_a_slow_node_is_named_by_its_host_name(large_disk):
    with built(World(("straggler",), 0.7, nodes=2, ranks=8, threads=2), large_disk) as here:
        verdict = diagnose(here.run())
    assert verdict.limit == "straggler" and "wait for node n2," in verdict.evidence[1], verdict.evidence


def test_two_limits_that_lie_close_are_both_given(large_disk):
    """Neither limit is the CPU's, which the other tests' load would move after it was planted."""
    with built(World(("bandwidth", "iops"), ranks=1, second=1.15), large_disk) as here:
        verdict = diagnose(record := here.run())
    assert [each.limit for each in verdict.limits] == ["iops", "bandwidth"], record.experiments
    assert verdict.limits[0].limit == verdict.limit


def test_latency_that_lies_close_behind_the_bandwidth_is_given_too(large_disk):
    world = World(
        ("latency", "bandwidth"), layout="JPEGs", server=True, ranks=1, threads=2, bytes_per_s=8e6, second=0.8
    )
    with built(world, large_disk) as here:
        verdict = diagnose(record := here.run())
    assert {each.limit for each in verdict.limits} == {"bandwidth", "latency"}, record.experiments


def test_the_best_fix_gives_its_rate_when_it_is_run_again(disk, tmp_path):
    stoker("data", "make", data := disk.path / tmp_path.name, "--files=4", "--samples-per-file=200")
    disk.limit(read_iops=200)
    flags = [f"--data={data}", "--shuffle=records", "--batch-size=8", "--step-time=0.02", "--read-threads=4"]
    verdict = diagnose(record := run(tmp_path / "out", *flags, preexec_fn=disk.inside))
    assert ["--shuffle", "files"] in [fix.flags for fix in verdict.fixes], record.experiments
    best = verdict.fixes[0]
    again = run(tmp_path / "again", *flags, *best.flags, "--no-experiments", preexec_fn=disk.inside)
    assert again.measurement.steady_samples_per_s == pytest.approx(best.samples_per_s, rel=0.2)
    assert best.gain > 1.15


def test_reading_in_order_is_tried_on_unread_data_behind_a_cache(disk, tmp_path):
    """The cap is on bandwidth, so only the server's cache could make that faster."""
    stoker("data", "make", data := disk.path / tmp_path.name, "--files=4", "--samples-per-file=500")
    evict(map(str, data.iterdir()))
    disk.limit(read_bps=8e6)
    flags = ["--shuffle=records", "--batch-size=2", "--step-time=0.01", "--read-threads=1", "--ranks=2"]
    with cached_server(data, preexec_fn=disk.inside) as mount:
        record = run(tmp_path / "out", f"--data={mount}", *flags, "--duration=2", "--experiment-time=30")
    [in_order] = [each for each in record.experiments if each.flags == ["--shuffle", "files"]]
    assert not in_order.reread and 0 < in_order.bytes_per_s < 1.2 * 8e6
    [fewer] = [each for each in record.experiments if each.name == "fewer_threads"]
    assert [bool(rate) for rate in fewer.rank_rates] == [True, False]


@pytest.fixture
def capped(disk, tmp_path):
    """A dataset of 80 MB, on a disk that gives a third of what these flags ask for."""
    stoker("data", "make", data := disk.path / tmp_path.name, "--files=14", "--samples-per-file=50")
    disk.limit(read_bps=20e6)
    return data, ["--batch-size=4", "--step-time=0.008", "--read-threads=2"]


def test_with_no_unread_data_behind_a_cache_the_cause_is_unknown_and_the_way_out_is_given(
    disk, capped, tmp_path
):
    data, flags = capped
    evict(map(str, data.iterdir()))
    with cached_server(data, preexec_fn=disk.inside) as mount:
        verdict = diagnose(run(tmp_path / "out", f"--data={mount}", *flags))
    assert (verdict.limit, verdict.fixes) == ("unknown", [])
    assert "no unread data" in verdict.evidence[1] and "--duration" in verdict.advice[0]


def test_staging_is_tried_where_the_site_has_a_disk_in_each_node_and_leaves_nothing(disk, capped, tmp_path):
    data, flags = capped
    (local := tmp_path / "local").mkdir()
    (site := tmp_path / "site.yaml").write_text(f"storages: {{nvme: {{kind: local, path: {local}}}}}")
    run(tmp_path / "out", f"--site={site}", f"--data={data}", *flags, preexec_fn=disk.inside)
    verdict = report(tmp_path / "out")["verdict"]
    assert [fix["flags"] for fix in verdict["fixes"]] == [["--storage", "nvme"]] and not list(local.iterdir())
    text = stoker("report", tmp_path / "out").stdout
    assert "--storage nvme: " in text and "advice that was not measured" in text


def test_the_experiments_end_when_their_time_is_up(capped, tmp_path):
    data, flags = capped
    with slow_mount(data, read_s=0.3) as mount:
        record = run(
            tmp_path / "out",
            f"--data={mount}",
            *flags,
            "--batch-size=1",
            "--duration=6",
            "--experiment-time=15",
        )
    assert "--experiment-time was up" in " ".join(record.notes) and record.experiments
