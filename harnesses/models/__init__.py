"""What every engine needs of a model: presets, weights and architecture facts."""
