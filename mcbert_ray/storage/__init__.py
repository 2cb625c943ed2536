"""File access on a local disk, in an object store and on the Hugging Face Hub."""
