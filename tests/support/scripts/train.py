"""A researcher's PyTorch script, for `stoker watch`. It knows nothing of Stoker, and a sleep stands for its GPU."""

import argparse
import io
import os
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Files(Dataset):
    """Decodes each JPEG `decodes` times. With 0 it only reads, as it does any other file."""

    def __init__(self, folder, decodes):
        self.paths = sorted(str(path) for path in Path(folder).rglob("*.*") if not path.name.startswith("."))
        self.decodes = decodes

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        with open(self.paths[number], "rb") as file:
            image = Image.open(file) if self.decodes else None
            pixels = (
                np.array(image.convert("RGB").resize((32, 32)))
                if image
                else np.frombuffer(file.read(), np.uint8)[:8].copy()
            )
            for _ in range(self.decodes - 1):
                file.seek(0)
                Image.open(io.BytesIO(file.read())).load()
        return torch.from_numpy(pixels), number


def shards(folder, decodes):
    import webdataset

    def load(sample):
        for _ in range(decodes):
            Image.open(io.BytesIO(sample["jpg"])).load()
        return torch.zeros(8), 0

    files = sorted(map(str, Path(folder).glob("*.tar")))
    return webdataset.WebDataset(files, shardshuffle=len(files), nodesplitter=webdataset.split_by_node).map(
        load
    )


def train(flags):
    torch.set_num_threads(1)
    if together := int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("gloo")
    if any(Path(flags.data).glob("*.tar")):
        loader = DataLoader(shards(flags.data, flags.decodes), flags.batch, num_workers=flags.workers)
    else:
        dataset = Files(flags.data, flags.decodes)
        sampler = DistributedSampler(dataset) if together else None
        loader = DataLoader(dataset, flags.batch, not together, sampler, num_workers=flags.workers)
    steps, times = 0, deque(maxlen=1000)
    for _ in range(flags.epochs):
        for _ in loader:
            time.sleep(flags.step)
            if together:
                distributed.all_reduce(torch.zeros(1))
            times.append(time.perf_counter())
            if (steps := steps + 1) == flags.steps:
                break
    later = list(times)[len(times) // 4 :]
    sys.stdout.write(f"{(len(later) - 1) * flags.batch / (later[-1] - later[0])} samples/s\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    for name, default in {
        "batch": 8,
        "workers": 2,
        "step": 0.02,
        "steps": 0,
        "epochs": 1,
        "decodes": 0,
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    train(parser.parse_known_args()[0])
