"""What a run reads besides its config: the model's files and the prompts."""
