"""Numbered checkpoints: commit, retention and resume. docs/training.md specifies what is stored."""
