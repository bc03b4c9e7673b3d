"""From files to batches: sources, the manifest, packs, the batch plan, loaders and views."""
