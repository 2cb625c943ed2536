"""`mcbert check`: tests of a cluster's nodes, storage and GPUs."""
