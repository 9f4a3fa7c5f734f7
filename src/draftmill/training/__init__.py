"""Running a training: in this process, or on several GPUs and hosts."""
