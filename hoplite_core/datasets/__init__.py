"""Reading, cleaning and splitting of labelled image datasets.

`sources.open_sources` lists the samples, `ingest.ingest_images` decodes them, and `clean.clean_dataset` rejects problem
images and assigns the splits. `dataset.Dataset` is the result that training reads. Nothing here imports torch.
"""
