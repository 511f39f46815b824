"""Where each rule comes from. NeMo RL's rules change between versions."""

INHERITANCE = "NeMo RL, nemo_rl/utils/config.py"
GENERATION = "NeMo RL (August 2026), nemo_rl/models/generation/megatron/config.py"
BACK_ENDS = "NeMo RL (August 2026), examples/configs/grpo_math_1B.yaml"
LOGPROBS = "NeMo RL (August 2026): the trainer applies temperature, top-k and top-p"
ZERO_KL = "NeMo RL pull request 3208, and the recipes that reach zero with it"
LATER_ZERO_KL = "NeMo RL after pull request 3208, zero_train_gen_mismatch.py"
ASYNCHRONOUS = "NeMo RL (August 2026): async GRPO, and the samplers of async_rl"
