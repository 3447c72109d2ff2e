"""The open watcher of a process: its settings, its log, and the steps of the job."""
