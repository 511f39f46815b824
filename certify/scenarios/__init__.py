"""What a suite asks the engines to do, and what must be seen to have happened."""
