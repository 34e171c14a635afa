"""Speed and memory of `annotate`, on the CPU and on a GPU."""
