"""`make gpu-check`: everything that only a GPU can confirm, in one command and within a deadline."""
