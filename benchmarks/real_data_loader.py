"""One epoch of PyTorch's DataLoader, with each format opened as its users do. usage: FORMAT FOLDER WORKERS BATCH"""

import functools
import json
import os
import sys
import time
from pathlib import Path

import torch  # before pyarrow, whose wheel loads an older libstdc++

# isort: split
import h5py
import numpy as np
import pyarrow.parquet as pq
import webdataset
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchvision import datasets, transforms

SEQUENCE_LENGTH = 4096
TRANSFORM = transforms.Compose([transforms.RandomResizedCrop(224), transforms.PILToTensor()])


class Npz(Dataset):
    def __init__(self, folder):
        self.files = sorted(folder.glob("*.npz"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        return torch.from_numpy(np.resize(np.load(self.files[number])["x"], 1 << 19))


class Parquet(IterableDataset):
    def __init__(self, folder):
        self.files = sorted(folder.glob("*.parquet"))

    def __iter__(self):
        worker = get_worker_info()
        for path in self.files[worker.id :: worker.num_workers]:
            with path.open("rb") as file:
                table = pq.ParquetFile(file)
                for group in range(table.num_row_groups):
                    for row in table.read_row_group(group).to_pylist():
                        yield torch.frombuffer(bytearray(row["data"]), dtype=torch.uint8)


class Hdf5(Dataset):
    def __init__(self, folder):
        self.files = sorted(folder.glob("*.h5"))
        with h5py.File(self.files[0]) as first:
            self.rows = len(first["records"])
        self.records = functools.cache(lambda number: h5py.File(self.files[number])["records"])

    def __len__(self):
        return self.rows * len(self.files)

    def __getitem__(self, number):
        return self.records(number // self.rows)[number % self.rows]


class Tokens(Dataset):
    """Samples are cut from the file's own documents, shuffled."""

    def __init__(self, folder):
        [path] = folder.glob("*.bin")
        self.tokens, index = np.memmap(path, "<u2", "r"), path.with_suffix(".idx").read_bytes()
        lengths = np.frombuffer(index, "<i4", int.from_bytes(index[18:26], "little"), 34)
        order = np.random.default_rng(0).permutation(len(lengths))
        self.starts, self.bounds = (lengths.cumsum() - lengths)[order], np.append(0, lengths[order].cumsum())

    def __len__(self):
        return (len(self.tokens) - 1) // SEQUENCE_LENGTH

    def __getitem__(self, number):
        at, stop, parts = number * SEQUENCE_LENGTH, (number + 1) * SEQUENCE_LENGTH + 1, []
        document = self.bounds.searchsorted(at, "right") - 1
        while at < stop:
            start, end = (
                self.starts[document] + at - self.bounds[document],
                min(stop, self.bounds[document + 1]),
            )
            parts.append(self.tokens[start : start + end - at])
            at, document = end, document + 1
        return np.concatenate(parts).astype(np.int64)


def shards(folder):
    files = sorted(map(str, folder.glob("*.tar")))
    return (
        webdataset.WebDataset(files, shardshuffle=len(files))
        .decode("pil")
        .map(lambda each: TRANSFORM(each["jpg"]))
    )


DATASETS = {
    "jpeg": lambda folder: datasets.ImageFolder(folder, TRANSFORM),
    "npz": Npz,
    "webdataset": shards,
    "parquet": Parquet,
    "hdf5": Hdf5,
    "tokens": Tokens,
}

name, data, workers, batch_size = sys.argv[1:]
dataset = DATASETS[name](Path(data))
loader = DataLoader(
    dataset, int(batch_size), not isinstance(dataset, IterableDataset), num_workers=int(workers)
)
start, cpu_before_s = time.perf_counter(), sum(os.times()[:4])
samples = sum(len(batch[0] if isinstance(batch, list) else batch) for batch in loader)
seconds, cpu_s = time.perf_counter() - start, sum(os.times()[:4]) - cpu_before_s
print(json.dumps({"samples": samples, "seconds": seconds, "cpu_s": cpu_s}))
