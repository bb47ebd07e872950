"""The operating system: files, and the CPUs and memory that a process may use."""
