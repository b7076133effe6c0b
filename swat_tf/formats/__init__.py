"""What is stored on disk: versioned documents, fingerprints, atomic writes and resume folders."""
