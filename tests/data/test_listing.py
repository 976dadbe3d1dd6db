import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.data.formats.tfrecord import frame
from stoker.data.listing import Listing, classes, list_dataset, shard
from stoker.data.source import ListedFile, Place, connect
from stoker.errors import SetupError

STRAYS = {
    ".DS_Store": b"x" * 99,
    "_SUCCESS": b"",
    "README": b"about this data",
    "train-0.idx": b"0 17",
    "labels.txt": b"cat",
    "__MACOSX/a/._1.JPEG": b"x",
    "Thumbs.db": b"x" * 50,
}


def listed(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return list_dataset(connect(Place(url=str(folder))), str(folder))


def test_shards_are_known_by_content_and_strays_are_ignored(tmp_path):
    shards = {
        "a b/é.tfrecord": frame(b"1"),
        "no extension": frame(b"2"),
        "packed.gz": gzip.compress(frame(b"3")),
    }
    found = listed(tmp_path, {**shards, **STRAYS, "empty.tfrecord": b""})
    assert (found.format, [entry.name for entry in found.files]) == ("tfrecord", sorted(shards))
    assert found.ignored == len(STRAYS) + 1


def test_a_damaged_shard_stays_in_the_dataset_so_that_it_fails(tmp_path):
    found = listed(tmp_path, {"train-1": frame(b"1"), "train-2": b"garbage where a header should be"})
    assert len(found.files) == 2


def test_class_folders_take_any_case_of_extension(tmp_path):
    images = {"n01/a.JPEG": b"1", "n01/b.jpg": b"1", "n02/c.Png": b"1"}
    found = listed(tmp_path, {**images, **STRAYS, "overview.png": b"1"})
    assert [entry.name for entry in found.files] == list(images)
    assert classes(found.files) == ["n01", "n02"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    listed(tmp_path, {"all/n01/a.jpg": b"1"})
    (tmp_path / "subset").mkdir()
    (tmp_path / "subset/n01").symlink_to(tmp_path / "all/n01")
    (tmp_path / "all/n01/up").symlink_to(tmp_path)
    assert [entry.name for entry in listed(tmp_path / "subset", {}).files] == ["n01/a.jpg"]


def test_a_folder_of_strays_is_no_dataset(tmp_path):
    with pytest.raises(SetupError, match="holds no TFRecord, JPEG or npz"):
        listed(tmp_path, STRAYS)


@given(
    st.lists(st.integers(1, 1000), min_size=5, max_size=40),
    st.integers(1, 5),
    st.sampled_from(["tfrecord", "jpeg"]),
)
def test_every_file_goes_to_one_rank_and_the_shards_are_even(sizes, ranks, file_format):
    files = [ListedFile(str(number), size) for number, size in enumerate(sizes)]
    shards = shard(Listing(file_format, files), ranks)
    assert all(shards) and sorted(entry for each in shards for entry in each) == sorted(files)
    loads = [sum(entry.size for entry in each) for each in shards]
    assert max(loads) - min(loads) <= max(sizes)
