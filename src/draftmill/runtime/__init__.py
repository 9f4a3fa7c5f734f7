"""What any part may need of its host: processes, threads, progress, devices, private folders and hashing."""
