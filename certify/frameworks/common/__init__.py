"""What the translations of recipes share."""
