"""What is stored on disk: atomic writes, versioned documents, fingerprints, exports and workspaces."""
