description: A language model on Megatron's .bin and .idx, in sequences of 4,096 tokens. For emulation only.
dataset: llm_tokens
format: tokens
content: other
sequence_length: 4096
sample_bytes: 8192  # with tokens of 2 bytes
samples_per_file: 16384
batch_size: 16
loader: pytorch
shuffle: records
read_threads: 1
# The step depends far more on the model than on the GPU. Give your own with --step-time.
step_times:
  h100: {seconds: 2.44, source: "DLIO's megatron_deepspeed_LLNL, which names no GPU"}
  a100: {seconds: 2.44, source: "DLIO's megatron_deepspeed_LLNL, which names no GPU"}
  v100: {seconds: 2.44, source: "DLIO's megatron_deepspeed_LLNL, which names no GPU"}
  b200: {seconds: 2.44, source: "DLIO's megatron_deepspeed_LLNL, which names no GPU"}
  mi355: {seconds: 2.44, source: "DLIO's megatron_deepspeed_LLNL, which names no GPU"}
