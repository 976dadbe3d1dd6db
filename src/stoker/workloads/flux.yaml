description: FLUX as MLPerf Storage 3.0 sizes it, with encoded captions and images in Parquet files. For emulation only.
dataset: flux
format: parquet
content: other
sample_bytes: 2164832
samples_per_file: 288
batch_size: 48
loader: pytorch
read_threads: 8
step_times:
  b200: {seconds: 1.35, source: MLPerf Storage 3.0}
  mi355: {seconds: 2.025, batch_size: 72, source: MLPerf Storage 3.0}
