"""Precision recipes: what they ask of each module, and what the engines were seen to do."""
