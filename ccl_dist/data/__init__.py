"""Everything between a dataset's files and its batches.

The modules, in the order in which data passes through them:

- `sources` names the readers, which are in `own_*`, `plugin_source` and `published_*`. Each returns `records.Records`.
- `building` splits, checks and encodes the records, and returns a `dataset.Dataset`.
- `index` keeps a dataset of image files in the cache, and `listing` tells whether any of its files has changed.
- `store` reads each image once, and writes `shards` of its `survey` entry, its pixels (`packs`) and its `features`.
- `sampler` chooses the rows of each batch, `loader` fetches them, and `image_views` or `table_views` augments them.
"""
