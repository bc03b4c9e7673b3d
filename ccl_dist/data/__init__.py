"""From a dataset's files to batches: sources, the image cache, the sampler, views and the loader."""
