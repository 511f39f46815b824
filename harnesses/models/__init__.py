"""What every engine needs of a model: its weights and their layout."""
