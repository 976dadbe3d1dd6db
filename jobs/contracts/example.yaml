# What a file system for 256 GPUs must do. docs/contracts.md explains each key.
#   stoker validate --contract example --storage lustre --dry-run
name: Scratch storage for 256 H100 GPUs
gpu: h100
requirements:
  - checkpoint: {model: llama3-70b, save_within: 60s, restore_within: 45s}
  - train: {workload: resnet50, gpus: 256}
  - train: {workload: unet3d, gpus: 32}
  - files: {file_size: 256KiB, threads: 32, files_read_per_s: 50000}
  - write: {size: 200GB, rate: 10GB/s, max_latency: 5s}
  - name: Training beside a large model's checkpoints
    mix:
      train: {workload: resnet50, gpus: 256}
      checkpoint: {model: llama3-70b, every: 30min, save_within: 2min}
