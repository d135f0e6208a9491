"""The memory allocator settings for worker processes."""

# By default glibc returns each large tensor's memory to the kernel, so the next allocation incurs page faults.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
