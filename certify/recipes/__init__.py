"""NeMo RL recipes as configs, and the rules by which `check` judges any config."""
