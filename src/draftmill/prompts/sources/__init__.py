"""Where a dataset's files are: on disk, on S3 or on the hub."""
