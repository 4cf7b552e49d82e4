"""`conformance bench`: what can be known of the kernels' speed without a GPU, and timings with one."""
