"""What each command does, apart from its arguments (`cli`) and its pages (`views`)."""
