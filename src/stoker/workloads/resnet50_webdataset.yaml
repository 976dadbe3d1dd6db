description: ResNet-50 on ImageNet in WebDataset's tar shards, read as PyTorch does
model: resnet50
dataset: imagenet_webdataset
format: webdataset
sample_bytes: 114660
samples_per_file: 1251
batch_size: 256
loader: pytorch
read_threads: 8
shuffle_buffer: 1000
gradient_bytes: 102MB  # 25.6 million float32 weights
step_times:
  v100: {seconds: 0.3073, source: "Lambda's deeplearning-benchmark, 833 images/s in PyTorch at fp16"}
  a100: {seconds: 0.1618, source: "Lambda's deeplearning-benchmark, 1,582 images/s in PyTorch at fp16"}
  h100: {seconds: 0.0979, source: "Lambda's deeplearning-benchmark, 2,616 images/s in PyTorch at fp16"}
