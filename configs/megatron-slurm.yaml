# Qwen3-30B-A3B on three nodes of eight GPUs: two train, one generates. See megatron-slurm.sbatch.
model:
  name: Qwen/Qwen3-30B-A3B
placement: dedicated
steps: 18
generation:
  engine: megatron
  layout: {ep: 8}
training:
  engine: megatron
  layout: {ep: 8, pp: 2}
